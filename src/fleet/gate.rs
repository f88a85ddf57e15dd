//! Redis as requests see it: quick, or not there at all.
//!
//! The first failure closes the gate, and only a probe in the background opens it again. So a Redis that is slow
//! or gone costs a request two timeouts at most, and the requests after it nothing.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{RedisError, RedisResult};
use tokio::sync::Notify;

use super::link::{Connection, Link, has_code, within};
use crate::clock::{Backoff, Moment};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// This many in a row close the gate.
const SLOW_PROBES: u64 = 3;
const REST: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(2));
/// For commands that no request waits for.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Gate {
    link: Link,
    timeout: Duration,
    open: AtomicBool,
    /// Whether this instance knows which fleet it belongs to. Until then it has no business in Redis.
    admitted: AtomicBool,
    closed: Notify,
    failures: AtomicU64,
    trouble: Mutex<Option<String>>,
}

impl Gate {
    pub fn new(link: Link, timeout: Duration) -> Self {
        let trouble = Mutex::new(Some("not connected yet".into()));
        Self {
            link,
            timeout,
            open: AtomicBool::new(false),
            admitted: AtomicBool::new(false),
            closed: Notify::new(),
            failures: AtomicU64::new(0),
            trouble,
        }
    }

    /// Runs commands that a request waits for. `None` means: go on without Redis.
    pub async fn quickly<T, F>(&self, commands: impl FnOnce(Connection) -> F) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        self.quickly_since(Moment::NEVER, commands).await
    }

    /// The same, for a request that has been held up since `since`. All its waits together get two timeouts.
    pub async fn quickly_since<T, F>(
        &self,
        since: Moment,
        commands: impl FnOnce(Connection) -> F,
    ) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let limit = (since + 2 * self.timeout).since(Moment::now()).min(self.timeout);
        let connection =
            self.connection().filter(|_| !limit.is_zero() && self.open.load(Ordering::Relaxed))?;
        let result = within(limit, commands(connection)).await;
        // Missing a shortened limit says little about Redis.
        result
            .inspect_err(|error| {
                if limit == self.timeout || !error.is_timeout() {
                    self.failed(error)
                }
            })
            .ok()
    }

    /// Runs commands that nobody waits for, even if the gate has closed since the work that they finish began.
    pub async fn eventually<T, F>(&self, commands: impl FnOnce(Connection) -> F) -> Option<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        within(BACKGROUND_TIMEOUT, commands(self.connection()?))
            .await
            .inspect_err(|error| self.failed(error))
            .ok()
    }

    fn connection(&self) -> Option<Connection> {
        self.link.current().filter(|_| self.is_admitted())
    }

    pub(super) fn is_admitted(&self) -> bool {
        self.admitted.load(Ordering::Relaxed)
    }

    pub(super) fn admit(&self, admitted: bool) {
        self.admitted.store(admitted, Ordering::Relaxed);
    }

    /// Why the gate is closed, and how many commands have ever failed.
    pub fn health(&self) -> (Option<String>, u64) {
        let unknown = || (!self.is_admitted()).then(|| "it is not yet known whose keys it holds".into());
        (self.trouble.lock().clone().or_else(unknown), self.failures.load(Ordering::Relaxed))
    }

    fn failed(&self, error: &RedisError) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        // A full Redis refuses writes at once, and still serves reads.
        if has_code(error, &["OOM"]) {
            return;
        }
        if self.trouble.lock().replace(error.to_string()).is_none() {
            tracing::warn!("going on without Redis: {error}");
        }
        if self.open.swap(false, Ordering::Relaxed) {
            self.closed.notify_one();
        }
    }

    /// A round trip that takes over half the timeout is slow, since a miss waits for two commands.
    pub fn is_slow(took: Duration, timeout: Duration) -> bool {
        took > timeout / 2
    }

    /// A slow probe never opens the gate, and it takes several to close it, so that neither a hiccup nor a steady
    /// delay makes it flap.
    pub async fn probe_forever(&self, probe_key: &str) {
        let (mut rest, mut slow) = (REST, 0);
        loop {
            let probe = self.link.probe(probe_key, BACKGROUND_TIMEOUT.max(self.timeout)).await;
            slow = if probe.as_ref().is_ok_and(|took| !Self::is_slow(*took, self.timeout)) {
                0
            } else {
                slow + 1
            };
            let is_excused = slow < SLOW_PROBES && self.open.load(Ordering::Relaxed);
            match probe {
                Ok(took) if slow == 0 || is_excused && took <= self.timeout => {
                    if slow == 0 {
                        self.reopen();
                    }
                    if tokio::time::timeout(PROBE_INTERVAL, self.closed.notified()).await.is_err() {
                        rest.reset();
                        continue;
                    }
                }
                Ok(took) => {
                    let why = format!("it took {took:?} to answer, which is over half of redis.timeout");
                    self.failed(&std::io::Error::other(why).into());
                }
                Err(error) => self.failed(&error),
            }
            // One bad shard fails requests but not the probe, so the rest grows for as long as failures recur.
            rest.pause().await;
        }
    }

    fn reopen(&self) {
        self.open.store(true, Ordering::Relaxed);
        if self.trouble.lock().take().is_some() {
            tracing::info!("Redis is answering");
        }
    }
}
