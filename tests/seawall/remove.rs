//! `seawall remove` leaves nothing of seawall, and takes nothing else.

use nix::sys::signal::Signal;
use seawall::demo::LocalRedis;

use crate::harness::{Fleet, Seawall, command, get, redis, until};

const GUARDED_AND_LIMITED: &str = "
    [[route]]
    path = '/items/{id}'
    depends_on = ['items.id = {id}']
    guard = 'items.id = {id}'
    rate_limit = { limit = '1000/1h' }";
const LEFT: &str =
    "select (select count(*) from pg_replication_slots) + (select count(*) from pg_publication)";

/// What it printed, as `Err` if it failed.
async fn remove(sea: &Seawall, args: &[&str]) -> Result<String, String> {
    let mut remove = tokio::process::Command::from(command());
    let output =
        remove.arg("remove").arg("--config").arg(sea.config_file()).args(args).output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

async fn use_and_stop(fleet: &mut Fleet) {
    for id in 1..=30 {
        fleet.nodes[0].get(&format!("/items/{id}")).await;
    }
    let refusal = remove(&fleet.nodes[0], &[]).await.unwrap_err();
    assert!(refusal.contains("still running"), "{refusal}");
    fleet.nodes.iter().for_each(|node| node.signal(Signal::SIGTERM));
    for node in &mut fleet.nodes {
        node.exited().await;
    }
    let active = "select count(*) from pg_replication_slots where active";
    until("the slot is free", async || fleet.db.number(active).await == 0).await;
    assert_eq!(fleet.db.number(LEFT).await, 2);
}

#[tokio::test]
async fn it_drops_its_own_and_only_once_all_have_stopped() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, GUARDED_AND_LIMITED).await;
    use_and_stop(&mut fleet).await;
    let others = ["seawall:v1:user:7", "seawall:version", "seawall_eu:v1:{feed}:head"];
    for key in others {
        redis::<()>(&server, &format!("SET {key} 1")).await;
    }

    let plan = remove(&fleet.nodes[0], &["--dry-run"]).await.unwrap();
    assert_eq!(plan.matches("Would remove").count(), 3, "{plan}");
    assert_eq!(fleet.db.number(LEFT).await, 2);
    assert!(redis::<u64>(&server, "DBSIZE").await > 30);

    assert_eq!(remove(&fleet.nodes[0], &[]).await.unwrap().matches("Removed").count(), 3);
    assert_eq!((fleet.db.number(LEFT).await, fleet.db.number("select count(*) from items").await), (0, 100));
    let mut keys: Vec<String> = redis(&server, "KEYS *").await;
    keys.sort();
    assert_eq!(keys, others);
    assert_eq!(remove(&fleet.nodes[0], &[]).await.unwrap().matches("Not there").count(), 3);
}

#[tokio::test]
async fn it_reaches_every_shard_of_a_cluster() {
    let shards = LocalRedis::cluster(3, &[]).await.unwrap();
    let config = format!("redis.cluster = ['{}']\n{GUARDED_AND_LIMITED}", shards[0].url());
    let mut fleet = Fleet::start(2, &config).await;
    let traffic = fleet.nodes[0].admin_url("/traffic");
    until("the members see each other", async || get(&traffic).await.json()["members"][1].is_object()).await;
    use_and_stop(&mut fleet).await;

    remove(&fleet.nodes[0], &[]).await.unwrap();
    for shard in &shards {
        assert_eq!(redis::<Vec<String>>(shard, "KEYS *").await, [""; 0]);
    }
}

#[tokio::test]
async fn the_slot_goes_even_if_redis_is_down() {
    let mut server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, "").await;
    use_and_stop(&mut fleet).await;
    server.kill().await.unwrap();

    let failure = remove(&fleet.nodes[0], &[]).await.unwrap_err();
    assert!(failure.contains("cannot delete the keys in Redis"), "{failure}");
    assert_eq!(fleet.db.number(LEFT).await, 0);
}

#[tokio::test]
async fn check_names_a_slot_that_a_change_of_name_leaves_behind() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, "").await;
    use_and_stop(&mut fleet).await;
    let advice = async || {
        let report = fleet.nodes[0].cli(&["check"]).await.unwrap();
        report.lines().find_map(|line| line.find("SELECT pg_drop").map(|start| line[start..].to_owned()))
    };
    assert_eq!(advice().await, None);
    fleet.nodes[0].edit_config("name = 'renamed'");
    fleet.db.run(&advice().await.expect("the slot is not named")).await;
    assert_eq!(advice().await, None);
}
