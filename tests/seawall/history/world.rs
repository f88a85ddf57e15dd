//! Three instances, each with its own breakable links to Postgres and to Redis.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use seawall::demo::LocalRedis;
use tokio::sync::RwLock;

use super::judge::Judge;
use super::origin::Origin;
use crate::harness::{Database, Relay, Seawall, redis};

pub const INSTANCES: usize = 3;
pub const ROWS: usize = 200;
pub const MAX_STALENESS: Duration = Duration::from_secs(1);

/// What the clients and the faults share.
pub struct World {
    pub judge: Arc<Judge>,
    pub origin: Arc<Origin>,
    pub ports: [u16; INSTANCES],
    /// The URL of whichever server is the primary.
    pub database: String,
    /// Held for writing while asynchronous commits could be lost.
    pub lossy_writes: RwLock<()>,
    /// The instance that a load balancer would have taken out of service.
    pub avoided: Cell<Option<usize>>,
}

/// What only the faults touch.
pub struct Servers {
    pub nodes: Vec<Seawall>,
    pub db: Database,
    pub redis: LocalRedis,
    /// One for each instance, and then the application's.
    pub to_postgres: Vec<Relay>,
    pub to_redis: Vec<Relay>,
    pub layout: u64,
}

/// What the first instance, which is never restarted, and the servers hold.
#[derive(Debug)]
pub struct Resources {
    pub memory_kib: u64,
    pub tasks: u64,
    pub descriptors: usize,
    pub redis_keys: u64,
    pub retained_wal: i64,
}

impl World {
    /// Any four seeds in a row try both kinds of slot, with and without a second delete. Seed 1 is the hardest: a
    /// durable slot keeps entries across a change of leader, and no second delete covers up a first that came too early.
    pub async fn start(seed: u64) -> (Self, Servers) {
        let wal_cap = if seed % 2 == 1 { "1GB" } else { "-1" };
        let second_delete = if matches!(seed % 4, 1 | 2) { "second_delete = '0s'," } else { "" };
        let schema = format!(
            "create table items (id int8 primary key, version int8, layout int8);
             insert into items select n, 0, 0 from generate_series(1, {ROWS}) n"
        );
        let db = Database::start(&[("max_slot_wal_keep_size", wal_cap)], &schema).await;
        let redis = LocalRedis::start(&[]).await.unwrap();
        let to_postgres = join_all((0..=INSTANCES).map(|_| Relay::to(db.server.port()))).await;
        let to_redis = join_all((0..INSTANCES).map(|_| Relay::to(redis.port()))).await;
        let url = |relay: &Relay| format!("postgres://postgres@127.0.0.1:{}/postgres", relay.port);
        let (judge, database) = (Arc::new(Judge::new()), url(&to_postgres[INSTANCES]));
        let origin = Origin::start(&database, judge.clone()).await;
        // One fetch at a time holds only while Redis answers, which on a busy machine can take over the default 50 ms.
        let config = |n: usize| {
            format!(
                "origin.url = 'http://127.0.0.1:{}'\norigin.queue_timeout = '30s'\npostgres.url = '{}'
                 redis = {{ url = 'redis://127.0.0.1:{}', timeout = '1s', memory = '1MiB' }}
                 cache = {{ {second_delete} memory = '2MiB' }}
                 route = [
                   {{ path = '/items/{{id}}', depends_on = ['items.id = {{id}}'], guard = 'items.id = {{id}}' }},
                   {{ path = '/strict/{{id}}', depends_on = ['items.id = {{id}}'], consistency = 'strict' }},
                 ]",
                origin.port,
                url(&to_postgres[n]),
                to_redis[n].port
            )
        };
        let nodes = join_all((0..INSTANCES).map(async |n| Seawall::start(&config(n)).await)).await;
        let ports = std::array::from_fn(|n| nodes[n].port);
        let world =
            Self { judge, origin, ports, database, lossy_writes: RwLock::new(()), avoided: Cell::new(None) };
        (world, Servers { nodes, db, redis, to_postgres, to_redis, layout: 0 })
    }

    /// A frozen instance gets a few requests, which it answers when it thaws, and the rest go elsewhere.
    pub fn an_instance(&self, random: &mut fastrand::Rng) -> usize {
        let instance = random.usize(..INSTANCES);
        if self.avoided.get() == Some(instance) && random.u32(..1_000) > 0 {
            (instance + 1) % INSTANCES
        } else {
            instance
        }
    }
}

impl Servers {
    pub async fn healed(&self) {
        for node in &self.nodes {
            node.caught_up().await;
            node.live().await;
        }
    }

    /// A time with no fault, in which each key must have one fetch at a time.
    pub async fn calm(&self, world: &World, duration: Duration) {
        self.healed().await;
        // A link that was cut is found to be dead only when it is next used.
        tokio::time::sleep(duration).await;
        self.healed().await;
        world.judge.calm(true);
        tokio::time::sleep(duration).await;
        world.judge.calm(false);
    }

    pub async fn leader(&self) -> Option<usize> {
        join_all(self.nodes.iter().map(Seawall::status))
            .await
            .iter()
            .position(|status| status["fleet"]["role"] == "leader")
    }

    pub async fn resources(&self) -> Resources {
        let (node, status) = (&self.nodes[0], self.nodes[0].status().await);
        let process = |program: &str, args: &[&str]| {
            let output =
                std::process::Command::new(program).args(args).arg(node.pid().to_string()).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        Resources {
            memory_kib: process("ps", &["-o", "rss=", "-p"]).trim().parse().unwrap(),
            tasks: status["tasks"].as_u64().unwrap(),
            descriptors: process("lsof", &["-nP", "-a", "-d", "0-99999", "-p"]).lines().count() - 1,
            redis_keys: redis(&self.redis, "DBSIZE").await,
            retained_wal: self
                .db
                .number("select max(pg_current_wal_lsn() - restart_lsn) from pg_replication_slots")
                .await,
        }
    }
}
