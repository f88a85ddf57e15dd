//! What can go wrong. Each fault is undone before it returns; healing is seawall's job.

use std::sync::atomic::Ordering;
use std::time::Duration;

use fastrand::Rng;
use seawall::demo::{LocalRedis, Signal};

use super::judge::Part;
use super::world::{INSTANCES, MAX_STALENESS, Servers, World};
use crate::harness::{Database, Relay, redis, replicate, until};

#[derive(Clone, Copy, Debug, strum::VariantArray)]
pub enum Fault {
    KillInstance,
    StopInstance,
    FreezeInstance,
    ReloadConfig,
    CutFromRedis,
    CutFromPostgres,
    FreezeRedis,
    FlushRedis,
    RestoreRedis,
    FailRedisOver,
    FreezePostgres,
    CrashPostgres,
    PromoteStandby,
    KillWalsender,
    StallCommits,
    RewriteTable,
    FailOrigin,
}

impl Fault {
    pub async fn inflict(self, world: &World, servers: &mut Servers, random: &mut Rng) {
        // Mostly longer than `max_staleness`, and mostly aimed at the leader.
        let length = Duration::from_millis(random.u64(700..2_200));
        let a_while = || tokio::time::sleep(length);
        let (other, at_leader) = (random.usize(..INSTANCES), random.u8(..3) > 0);
        let victim = servers.leader().await.filter(|_| at_leader).unwrap_or(other);
        let cut = async |relay: &Relay| {
            relay.cut();
            a_while().await;
            relay.mend();
        };
        match self {
            Self::KillInstance => restart(world, servers, victim.max(1), Signal::SIGKILL, length).await,
            Self::StopInstance => restart(world, servers, victim.max(1), Signal::SIGTERM, length).await,
            Self::FreezeInstance => {
                world.avoided.set(Some(victim));
                servers.nodes[victim].signal(Signal::SIGSTOP);
                tokio::time::sleep(length * 2).await;
                servers.nodes[victim].signal(Signal::SIGCONT);
                world.avoided.set(None);
            }
            Self::ReloadConfig => {
                // A changed lifetime gives every route new keys. The instances disagree for a while, as in a deploy.
                let ttl = format!("defaults.ttl = '{}s'", random.u32(5..600));
                for node in &servers.nodes {
                    let config =
                        crate::harness::merge(&std::fs::read_to_string(node.config_file()).unwrap(), &ttl);
                    std::fs::write(node.config_file(), config).unwrap();
                    node.signal(Signal::SIGHUP);
                    tokio::time::sleep(length / 4).await;
                }
            }
            Self::CutFromRedis => cut(&servers.to_redis[victim]).await,
            Self::CutFromPostgres => cut(&servers.to_postgres[victim]).await,
            Self::FreezeRedis => {
                servers.redis.signal(Signal::SIGSTOP).unwrap();
                a_while().await;
                servers.redis.signal(Signal::SIGCONT).unwrap();
            }
            Self::FlushRedis => redis(&servers.redis, "FLUSHALL").await,
            Self::RestoreRedis => {
                servers.healed().await;
                redis::<()>(&servers.redis, "SAVE").await;
                tokio::time::sleep(length * 2).await;
                servers.redis.restart().await.unwrap();
                a_while().await;
            }
            Self::FailRedisOver => {
                servers.healed().await;
                let replica = LocalRedis::start(&[]).await.unwrap();
                replicate(&replica, &servers.redis).await;
                redis::<()>(&replica, "REPLICAOF NO ONE").await;
                tokio::time::sleep(MAX_STALENESS + length).await;
                // The instances find the new server one by one. Until the leader has, nobody mends it.
                for next in 1..=INSTANCES {
                    let relay = &servers.to_redis[(victim + next) % INSTANCES];
                    relay.retarget(replica.port());
                    relay.hang_up();
                    tokio::time::sleep(length / 4).await;
                }
                servers.redis = replica;
            }
            Self::FreezePostgres => {
                servers.db.server.signal_all(Signal::SIGSTOP).unwrap();
                a_while().await;
                servers.db.server.signal_all(Signal::SIGCONT).unwrap();
            }
            Self::CrashPostgres => lose_primary(world, servers, false).await,
            Self::PromoteStandby => lose_primary(world, servers, true).await,
            Self::KillWalsender => {
                servers
                    .db
                    .run("select pg_terminate_backend(active_pid) from pg_replication_slots where active")
                    .await;
            }
            Self::StallCommits => {
                for standbys in ["absent", ""] {
                    servers
                        .db
                        .run(&format!("alter system set synchronous_standby_names = '{standbys}'"))
                        .await;
                    servers.db.run("select pg_reload_conf()").await;
                    a_while().await;
                }
            }
            Self::RewriteTable => {
                servers.layout += 1;
                servers
                    .db
                    .run(&format!("alter table items alter layout type int8 using {}", servers.layout))
                    .await;
                world.judge.schema_changed(servers.layout);
                a_while().await;
            }
            Self::FailOrigin => world.judge.breaking(Part::Origin, fail_origin(world, servers, length)).await,
        }
    }
}

async fn restart(world: &World, servers: &mut Servers, instance: usize, signal: Signal, down: Duration) {
    let node = &mut servers.nodes[instance];
    let fault = async {
        node.signal(signal);
        node.exited().await;
        tokio::time::sleep(down).await;
        world.judge.restarted(instance);
        node.restart().await;
    };
    world.judge.breaking(Part::Instance(instance), fault).await;
}

/// Crashes the primary, and then restarts it or promotes a standby that has every acknowledged commit.
async fn lose_primary(world: &World, servers: &mut Servers, promote: bool) {
    let _no_lossy_writes = world.lossy_writes.write().await;
    let flush = "select pg_logical_emit_message(true, '', '')";
    let standby = if promote { Some(servers.db.server.standby(&[]).await.unwrap()) } else { None };
    let synchronous = "alter system set synchronous_standby_names = 'walreceiver'";
    if promote {
        servers.db.run(synchronous).await;
        servers.db.run("select pg_reload_conf()").await;
        let waited_for = "select count(*) from pg_stat_replication where sync_state = 'sync'";
        until("the standby is synchronous", async || servers.db.number(waited_for).await == 1).await;
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    servers.db.run(flush).await;
    let fault = async {
        servers.db.server.crash().await.unwrap();
        match standby {
            Some(server) => {
                server.promote().await.unwrap();
                servers.to_postgres.iter().for_each(|relay| relay.retarget(server.port()));
                servers.db = Database { server };
            }
            None => servers.db.server.restart().await.unwrap(),
        }
    };
    world.judge.breaking(Part::Postgres, fault).await;
}

/// The origin is excused until each instance's breakers have closed again.
async fn fail_origin(world: &World, servers: &Servers, length: Duration) {
    world.origin.failing.store(true, Ordering::Relaxed);
    tokio::time::sleep(length).await;
    world.origin.failing.store(false, Ordering::Relaxed);
    tokio::time::sleep(Duration::from_millis(300)).await;
    for node in &servers.nodes {
        let closed = |status: &serde_json::Value| {
            status["origin"]["breakers"].as_object().unwrap().values().all(|state| state == "closed")
        };
        node.until_status("the breakers are closed", closed).await;
    }
}
