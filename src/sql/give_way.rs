//! Statements that give way to every other session, and are tried again.
//!
//! Postgres ends a deadlock by failing whichever session notices it, and that may be the migration:
//!
//! ```text
//! migration   locks b ............................. waits for a ... notices, and fails
//! statement             locks a, waits for b ...........................................
//! ```
//!
//! So a statement does not wait. It takes its tables' locks with `NOWAIT`, and any other lock, such as a partition's or
//! one that a function takes, within the shortest timeout that Postgres has. `watchdog.rs` deals with the locks it holds.

use std::sync::LazyLock;
use std::time::Duration;

use sqlx::AssertSqlSafe;

use crate::clock::{Backoff, Moment, Pace};
use crate::postgres::Problem;

const DEADLOCK: &str = "40P01";
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
/// Shared by all statements, since each failed try is a line in Postgres's log.
static RETRIES: LazyLock<Pace> = LazyLock::new(|| Pace::new(Duration::from_millis(20), 10));

/// The tries of one statement, which share its timeout.
pub struct Tries {
    deadline: Moment,
    backoff: Backoff,
}

impl Tries {
    pub fn within(timeout: Duration) -> Self {
        Self { deadline: Moment::now() + timeout, backoff: BACKOFF }
    }

    /// Opens the transaction of one try. `relations` are quoted for SQL.
    ///
    /// The last timeout frees the transaction's locks if this process freezes or is cut off, or a migration would wait
    /// for them, and the application behind it.
    pub fn begin(&self, relations: &[String]) -> AssertSqlSafe<String> {
        AssertSqlSafe(format!(
            "begin read only; set local row_security = on; set local lock_timeout = 1; \
             set local statement_timeout = {}; set local idle_in_transaction_session_timeout = '5s'; {}",
            self.left().as_millis() + 1,
            lock(relations)
        ))
    }

    /// Whether the try gave way and there is time for another, which is then due.
    pub async fn again_after(&mut self, problem: &Problem) -> bool {
        if !gave_way(problem) || self.left().is_zero() {
            return false;
        }
        let left = self.left();
        let pause = async {
            self.backoff.pause().await;
            RETRIES.step().await;
        };
        tokio::time::timeout(left, pause).await.is_ok()
    }

    fn left(&self) -> Duration {
        self.deadline.since(Moment::now())
    }
}

/// `ONLY` leaves partitions out, or a lock on one that the statement does not read would keep it from running.
pub fn lock(relations: &[String]) -> String {
    match relations {
        [] => String::new(),
        _ => format!("lock table only {} in access share mode nowait", relations.join(", only ")),
    }
}

pub fn gave_way(problem: &Problem) -> bool {
    matches!(problem.code(), Some(Problem::LOCK_TIMEOUT | Problem::CANCELLED | DEADLOCK))
}
