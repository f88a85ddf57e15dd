use futures_util::future::join_all;
use seawall::demo::LocalRedis;

use super::{Database, ITEM_ROUTE, ITEMS, Origin, Seawall, base_config, merge, until};

/// Instances that share one Redis, in front of the `items` table, with a durable slot.
pub struct Fleet {
    pub nodes: Vec<Seawall>,
    pub origin: Origin,
    pub db: Database,
    pub config: String,
}

/// Runs one command, given as words, on a connection of its own.
pub async fn redis<T: redis::FromRedisValue>(server: &LocalRedis, words: &str) -> T {
    let mut connection = redis::Client::open(server.url())
        .unwrap()
        .get_multiplexed_async_connection_with_config(
            &redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None),
        )
        .await
        .unwrap();
    let mut command = redis::Cmd::new();
    command.arg(words.split(' ').collect::<Vec<_>>());
    command.query_async(&mut connection).await.unwrap_or_else(|error| panic!("{words}: {error}"))
}

/// A number from INFO, such as `used_memory`.
pub async fn redis_info(server: &LocalRedis, field: &str) -> u64 {
    let info: String = redis(server, "INFO").await;
    info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.parse().ok()).unwrap()
}

/// Makes one server a replica of another, and waits until it has the same data.
pub async fn replicate(replica: &LocalRedis, master: &LocalRedis) {
    redis::<()>(master, "CONFIG SET repl-diskless-sync-delay 0").await;
    redis::<()>(replica, &format!("REPLICAOF 127.0.0.1 {}", master.port())).await;
    let synced =
        async || redis::<String>(replica, "INFO replication").await.contains("master_link_status:up");
    until("the replica is in step", synced).await;
}

impl Fleet {
    /// Three instances on this server.
    pub async fn on(server: &LocalRedis, config: &str) -> Self {
        Self::start(3, &merge(&format!("redis.url = '{}'", server.url()), config)).await
    }

    /// `config` must say where Redis is. Its timeout is long unless set, so that a slow machine does not trip it.
    pub async fn start(size: usize, config: &str) -> Self {
        let db = Database::start(&[("max_slot_wal_keep_size", "1GB")], ITEMS).await;
        let origin =
            Origin::sql(&db, &[("parents", "select parent::text from items where id = $1::int")]).await;
        let config =
            merge(&merge(&base_config(&db, &origin), &format!("redis.timeout = '5s'\n{ITEM_ROUTE}")), config);
        let fleet =
            Self { nodes: join_all((0..size).map(|_| Seawall::start(&config))).await, origin, db, config };
        fleet.live().await;
        fleet
    }

    pub async fn live(&self) {
        for node in &self.nodes {
            node.live().await;
        }
    }

    /// Runs SQL, and waits until every instance has passed it.
    pub async fn write(&self, sql: &str) {
        self.db.run(sql).await;
        join_all(self.nodes.iter().map(Seawall::caught_up)).await;
    }

    /// Waits for a leader, and moves it to the front of `nodes`.
    pub async fn leader_first(&mut self) {
        until("there is a leader", async || {
            self.nodes.rotate_left(1);
            self.nodes[0].status().await["fleet"]["role"] == "leader"
        })
        .await;
    }

    /// Waits until one instance's fill of a new key serves all the others from Redis.
    pub async fn shares(&self) {
        until("the instances share entries", async || {
            let target = format!("/items/{}", fastrand::u32(1_000_000..1_000_000_000));
            let mut reasons = vec![];
            for node in &self.nodes {
                reasons.push(node.get(&target).await.reason().to_owned());
            }
            reasons[1..].iter().all(|reason| reason == "redis")
        })
        .await;
    }
}
