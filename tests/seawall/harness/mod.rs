//! Real servers on free ports, and short ways to say what a scenario does to them.

mod browser;
mod client;
mod database;
mod fleet;
mod origin;
mod process;
mod relay;
mod tls;

use std::time::Duration;

use tokio::time::Instant;

pub use self::browser::Browser;
pub use self::client::{Answer, get, send};
pub use self::database::Database;
pub use self::fleet::{Fleet, redis, redis_info, replicate};
pub use self::origin::{Origin, Seen, respond};
pub use self::process::{Seawall, command, merge};
pub use self::relay::Relay;
pub use self::tls::connect_tls;

/// Generous, since the machine may be busy. No test that passes waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub const ITEMS: &str = "
    create table items (id int primary key, name text not null, parent int);
    insert into items select n, 'item ' || n, n % 2 from generate_series(1, 100) n;";

pub const ITEM_ROUTE: &str = r#"
    [[route]]
    path = "/items/{id}"
    depends_on = ["items.id = {id}"]
"#;

/// Polls until the condition holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Postgres, an origin that reads from it, and a live seawall in front. It derefs to the seawall.
pub struct Stack {
    pub sea: Seawall,
    pub origin: Origin,
    pub db: Database,
}

impl Stack {
    /// The `items` table behind `/items/{id}`. `config` is merged over that route's.
    pub async fn items(config: &str) -> Self {
        Self::start(ITEMS, &[], &merge(ITEM_ROUTE, config)).await
    }

    /// See [`Origin::sql`] for `queries`.
    pub async fn start(schema: &str, queries: &[(&str, &str)], config: &str) -> Self {
        Self::on(Database::start(&[], schema).await, queries, config).await
    }

    pub async fn on(db: Database, queries: &[(&str, &str)], config: &str) -> Self {
        let stack = Self::starting(db, queries, config).await;
        stack.sea.live().await;
        stack
    }

    /// Like [`Stack::on`], without waiting for seawall to be live.
    pub async fn starting(db: Database, queries: &[(&str, &str)], config: &str) -> Self {
        let origin = Origin::sql(&db, queries).await;
        Self { sea: Seawall::start(&merge(&base_config(&db, &origin), config)).await, origin, db }
    }

    /// Runs SQL behind seawall's back, and waits until the feed has passed it.
    pub async fn write(&self, sql: &str) {
        self.db.run(sql).await;
        self.sea.caught_up().await;
    }
}

impl std::ops::Deref for Stack {
    type Target = Seawall;
    fn deref(&self) -> &Seawall {
        &self.sea
    }
}

/// A long `max_staleness` and no second delete, so that neither can hide a missed invalidation, and a slow machine
/// cannot turn a hit into a miss. Tests of those settings set them.
pub fn base_config(db: &Database, origin: &Origin) -> String {
    format!(
        "origin.url = '{}'\npostgres.url = '{}'\ncache.second_delete = '0s'\ndefaults.max_staleness = '10m'",
        origin.url(),
        db.url()
    )
}
