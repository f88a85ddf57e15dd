//! Deployments that have the same `name`, and share a Redis or a database but not both.

use futures_util::future::join_all;
use seawall::demo::{LocalPostgres, LocalRedis};
use sqlx::{Connection, PgConnection};

use crate::harness::{
    Database, Fleet, ITEM_ROUTE, ITEMS, Origin, Relay, Seawall, base_config, get, merge, redis, respond,
    until,
};

const DURABLE: &[(&str, &str)] = &[("max_slot_wal_keep_size", "1GB")];
const ROUTES: &str = "
    route = [
      { path = '/items/{id}', depends_on = ['items.id = {id}'], guard = 'items.id = {id}' },
      { path = '/pages/{id}', depends_on = [] },
      { path = '/limited', depends_on = [], rate_limit.limit = '1/d' },
    ]";
const TARGETS: [&str; 3] = ["/items/1", "/pages/1", "/limited"];
const FLEET_SLOTS: &str = "select count(*) from pg_replication_slots where slot_name ~ 'fleet'";

/// An instance whose origin answers everything with the deployment's name.
struct Deployment {
    sea: Seawall,
    origin: Origin,
    name: &'static str,
}

impl Deployment {
    async fn start(name: &'static str, database_url: &str, server: &LocalRedis) -> Self {
        let origin = Origin::start(move |_| async move { respond(200, &[], name) }).await;
        let config = format!(
            "origin.url = '{}'\npostgres.url = '{database_url}'\nredis = {{ url = '{}', timeout = '5s' }}
             cache.second_delete = '0s'\ndefaults.max_staleness = '10m'\n{ROUTES}",
            origin.url(),
            server.url()
        );
        Self { sea: Seawall::start(&config).await, origin, name }
    }

    /// Leads, and leaves an entry of each route and a used-up allowance in Redis.
    async fn established(name: &'static str, database_url: &str, server: &LocalRedis) -> Self {
        let deployment = Self::start(name, database_url, server).await;
        deployment.sea.live().await;
        deployment.answers_as_itself(&TARGETS).await;
        until("the entries are stored", async || {
            redis::<Vec<String>>(server, "KEYS *:e:*}").await.len() == 3
        })
        .await;
        deployment
    }

    async fn answers_as_itself(&self, targets: &[&str]) {
        for target in targets {
            assert_eq!(self.sea.get(target).await.text(), self.name, "{target}");
        }
    }

    /// Waits until its own feed covers its routes.
    async fn stays_out(&self) {
        self.sea.degraded("follows another database").await;
        let is_covered = |status: &serde_json::Value| status["routes"][0]["problem"].is_null();
        assert_eq!(self.sea.until_status("it has a feed", is_covered).await["fleet"]["role"], "alone");
    }
}

#[tokio::test]
async fn a_second_database_stays_out_with_a_feed_of_its_own_and_joins_once_the_first_is_gone() {
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    // These two have one system id and timeline, as a clone has.
    let clone = Database::start(DURABLE, ITEMS).await;
    let unrelated = Database { server: LocalPostgres::start_unrelated(DURABLE).await.unwrap() };
    unrelated.run(ITEMS).await;
    db.run("create database sibling").await;
    let sibling = format!("{}?dbname=sibling", db.url());
    let mut sql = PgConnection::connect(&sibling).await.unwrap();
    sqlx::raw_sql(ITEMS).execute(&mut sql).await.unwrap();
    let mut production = Deployment::established("production", &db.url(), &server).await;

    let others = [("clone", clone.url()), ("unrelated", unrelated.url()), ("sibling", sibling)];
    let mut others = join_all(others.iter().map(async |(name, url)| {
        let other = Deployment::start(name, url, &server).await;
        until("it stays out", async || {
            other.answers_as_itself(&TARGETS[..2]).await;
            other.sea.cli(&["purge", "--url", "/none"]).await.is_ok()
        })
        .await;
        other.stays_out().await;
        other.answers_as_itself(&TARGETS).await;
        other.sea.cli(&["purge", "--all"]).await.unwrap();
        assert!(get(&other.sea.admin_url("/traffic")).await.json()["members"][1].is_null());
        other
    }))
    .await;
    production.sea.caught_up().await;
    production.sea.expect("/pages/1", "production", "memory").await;
    assert!(get(&production.sea.admin_url("/traffic")).await.json()["members"][1].is_null());

    others.truncate(1);
    let staging = &others[0];
    staging.sea.warm(&["/items/1"]).await;
    clone.run("update items set name = 'new' where id = 1").await;
    staging.sea.caught_up().await;
    staging.sea.expect("/items/1", "clone", "changed").await;
    assert_eq!(clone.number(FLEET_SLOTS).await, 0);

    production.sea.kill();
    staging.sea.live().await;
    staging.answers_as_itself(&TARGETS).await;
    production.sea.restart().await;
    production.stays_out().await;
    production.answers_as_itself(&TARGETS[..2]).await;
    until("no slot is left to hold WAL", async || db.number(FLEET_SLOTS).await == 0).await;
}

#[tokio::test]
async fn what_a_stopped_deployment_left_in_redis_is_not_used_by_its_clone() {
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    drop(Deployment::established("production", &db.url(), &server).await);
    let mut clone = Database::start(DURABLE, ITEMS).await;

    // First with its own servers down, when a backup copy is all that it could answer with.
    clone.server.stop().await.unwrap();
    let staging = Deployment::start("staging", &clone.url(), &server).await;
    staging.origin.fail_with(Some(503));
    staging.sea.until_status("it uses Redis", |status| status["fleet"]["redis_problem"].is_null()).await;
    for target in &TARGETS[..2] {
        assert!(staging.sea.get(target).await.status >= 500, "{target}");
    }
    staging.origin.fail_with(None);
    clone.server.restart().await.unwrap();
    staging.sea.live().await;
    staging.answers_as_itself(&TARGETS).await;
}

#[tokio::test]
async fn an_instance_without_postgres_follows_only_a_leader_at_the_same_address() {
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    let address = Relay::to(db.server.port()).await;
    let url = |port| format!("postgres://postgres@127.0.0.1:{port}/postgres");
    let _production = Deployment::established("production", &url(address.port), &server).await;
    let closed = seawall::demo::free_port().unwrap();
    address.retarget(closed);

    let stranger = Deployment::start("stranger", &url(closed), &server).await;
    stranger.sea.degraded("cannot reach Postgres").await;
    stranger.answers_as_itself(&TARGETS).await;
    let sibling = Deployment::start("sibling", &url(address.port), &server).await;
    sibling.sea.live().await;
    sibling.sea.expect("/pages/1", "production", "redis").await;
}

#[tokio::test]
async fn a_fleet_keeps_its_keys_when_postgres_restarts_or_fails_over() {
    let (server, mut old) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    let address = Relay::to(old.server.port()).await;
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", address.port);
    let first = Deployment::established("first", &url, &server).await;
    let second = Deployment::start("second", &url, &server).await;
    let is_one_fleet = async |db: &Database| {
        for node in [&first.sea, &second.sea] {
            node.caught_up().await;
            node.live().await;
        }
        assert_eq!(db.number("select count(*) from pg_replication_slots").await, 1);
    };
    is_one_fleet(&old).await;
    old.server.restart().await.unwrap();
    is_one_fleet(&old).await;

    let new = Database { server: old.server.standby(&[]).await.unwrap() };
    new.server.promote().await.unwrap();
    address.retarget(new.server.port());
    until("the new primary is followed", async || new.number(FLEET_SLOTS).await == 1).await;
    is_one_fleet(&new).await;
    second.sea.expect("/pages/1", "first", "redis").await;
    assert_eq!(second.sea.get("/limited").await.status, 429);
}

#[tokio::test]
async fn check_and_remove_notice_the_other_deployment_and_leave_it_alone() {
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    let production = Deployment::established("production", &db.url(), &server).await;
    let clone = Database::start(DURABLE, ITEMS).await;
    let mut staging = Deployment::start("staging", &clone.url(), &server).await;
    staging.sea.kill();
    production.sea.cli(&["check"]).await.unwrap();
    assert!(staging.sea.cli(&["check"]).await.unwrap_err().contains("one problem"));
    assert!(staging.sea.cli(&["remove"]).await.unwrap().contains("Left alone"));
    assert_eq!(redis::<Vec<String>>(&server, "KEYS *:e:*}").await.len(), 3);
    production.sea.caught_up().await;
    production.sea.expect("/items/1", "production", "memory").await;
}

#[tokio::test]
async fn a_fleet_on_another_redis_leaves_the_leader_alone_and_takes_over_once_it_is_gone() {
    let (one, other) = (LocalRedis::start(&[]).await.unwrap(), LocalRedis::start(&[]).await.unwrap());
    let mut first = Fleet::start(1, &format!("redis.url = '{}'", one.url())).await;
    let second = Seawall::start(&merge(&first.config, &format!("redis.url = '{}'", other.url()))).await;
    second.degraded("uses another Redis").await;
    second.caught_up().await;
    assert_eq!(first.nodes[0].log().matches("following the WAL").count(), 1);
    assert!(second.cli(&["check"]).await.unwrap().contains("uses another Redis"));
    assert!(second.cli(&["purge", "--all"]).await.unwrap_err().contains("did not confirm"));
    second.warm(&["/items/1"]).await;
    first.db.run("update items set name = 'new' where id = 1").await;
    second.caught_up().await;
    second.expect("/items/1", "new", "changed").await;

    first.nodes[0].kill();
    second.live().await;
}

#[tokio::test]
async fn a_leader_that_never_reached_redis_gives_way_to_one_that_does() {
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(DURABLE, ITEMS).await);
    let origin = Origin::sql(&db, &[]).await;
    let config = |url: &str| merge(&base_config(&db, &origin), &format!("redis.url = '{url}'\n{ITEM_ROUTE}"));
    let lost = Seawall::start(&config(&format!("{}/99", server.url()))).await;
    lost.caught_up().await;
    let sound = Seawall::start(&config(&server.url())).await;
    sound.live().await;
    assert!(!sound.log().contains("stays out"));
}
