//! Whether a leader follows the database that this instance names.
//!
//! Deployments on different databases may share a Redis and leave `name` as it is. Each leader signs the chain with
//! its running database, and no instance uses a chain before it has compared that with its own.

use std::time::Duration;

use parking_lot::Mutex;
use sqlx::Connection;

use super::chain::{Chain, Signature};
use super::place;
use crate::clock::Moment;
use crate::feed::SlotState;
use crate::postgres::{Database, Problem, Server, bounded};

/// How long a verdict against a leader stands before Postgres is asked again. `postgres.url` may have moved.
pub const RECHECK: Duration = Duration::from_secs(2);

/// The leader's signature if it follows this instance's database, `None` if it does not, or why that is unknown.
pub type Verdict = Result<Option<Signature>, Problem>;

pub struct Source {
    database: Database,
    slot: String,
    known: Mutex<Known>,
}

#[derive(Clone, Default)]
struct Known {
    /// Of the last leader that was found to be ours, which may be this instance.
    trusted: Option<Signature>,
    /// Whether Postgres itself has said so.
    confirmed: bool,
    /// The term of the last leader that was not trusted, with the verdict and its time.
    rejected: Option<(u64, Verdict, Moment)>,
}

impl Source {
    pub fn new(database: Database, slot: String) -> Self {
        Self { database, slot, known: Mutex::default() }
    }

    pub fn trusted(&self) -> Option<Signature> {
        self.known.lock().trusted
    }

    pub fn trust(&self, signature: Signature) {
        *self.known.lock() = Known { trusted: Some(signature), confirmed: true, rejected: None };
    }

    /// Judges whoever wrote the end of `chain`. It asks Postgres only about a database that is new to it.
    pub async fn vet(&self, chain: &Chain) -> Verdict {
        let (Some(head), Some((_, resume))) = (chain.head, &chain.state) else { return Ok(None) };
        let Known { trusted, confirmed, rejected } = self.known.lock().clone();
        let is_familiar = |new: &Signature| trusted.is_some_and(|old| old.database == new.database);
        if let Some(signature) =
            trusted.filter(|trusted| trusted.term == head.term).or(chain.signature.filter(is_familiar))
        {
            self.known.lock().trusted = Some(signature);
            return Ok(Some(signature));
        }
        if let Some((_, verdict, _)) =
            rejected.filter(|(term, _, at)| *term == head.term && at.elapsed() < RECHECK)
        {
            return verdict;
        }

        let answer = self.ask().await;
        let verdict = match (&answer, chain.signature) {
            (Ok((own, _)), Some(signature)) => {
                Ok((signature.database == own.identity()).then_some(signature))
            }
            // Format v1 allows a chain with no signature. Its leader is ours if it has our history and our slot is
            // in use: a clone has the same history, but that leader does not stream from it.
            (Ok((own, holder)), None) => {
                Ok(holder.filter(|_| own.history() == resume.plan.history).map(|walsender| Signature {
                    term: head.term,
                    database: own.identity(),
                    place: None,
                    scope: self.scope_on(own.identity()),
                    walsender,
                }))
            }
            (Err(_), Some(signature)) if self.seems_ours(signature, trusted).await => Ok(Some(signature)),
            (Err(problem), _) => Err(problem.clone()),
        };
        let rejected = Some((head.term, verdict.clone(), Moment::now()));
        *self.known.lock() = match verdict {
            Ok(ours @ Some(_)) => Known { trusted: ours, confirmed: answer.is_ok(), rejected: None },
            Ok(None) => Known { rejected, ..Known::default() },
            Err(_) => Known { trusted, confirmed, rejected },
        };
        verdict
    }

    /// Backup copies matter most while Postgres is down. An instance that cannot ask it goes by whether the leader
    /// belongs to the fleet that it was already in, or reached Postgres at the very same place.
    async fn seems_ours(&self, signature: Signature, trusted: Option<Signature>) -> bool {
        trusted.is_some_and(|trusted| trusted.scope == signature.scope)
            || place::of(&self.database).await.is_some_and(|own| signature.place == Some(own))
    }

    /// Returns if Postgres, once it answers, turns out not to be the database of a leader that was trusted without it.
    pub async fn until_disproved(&self) {
        loop {
            tokio::time::sleep(RECHECK).await;
            let Known { trusted: Some(trusted), confirmed: false, .. } = self.known.lock().clone() else {
                continue;
            };
            let Ok((own, _)) = self.ask().await else { continue };
            let known = &mut *self.known.lock();
            if known.trusted == Some(trusted) {
                if own.identity() != trusted.database {
                    *known = Known::default();
                    return;
                }
                known.confirmed = true;
            }
        }
    }

    /// The scope for a leader on this running database. A fleet keeps its own when `postgres.url` comes to lead to
    /// another, as after a restart or a failover, but a guess made without Postgres is not enough for that.
    pub fn scope_on(&self, database: u64) -> u64 {
        let Known { trusted, confirmed, .. } = *self.known.lock();
        trusted
            .filter(|trusted| confirmed || trusted.database == database)
            .map_or(database, |trusted| trusted.scope)
    }

    /// The scope that this instance shares with its like while no leader has given them one.
    pub async fn scope_without_leader(&self) -> Option<u64> {
        match self.trusted() {
            Some(trusted) => Some(trusted.scope),
            None => match self.ask().await {
                Ok((own, _)) => Some(own.identity()),
                Err(_) => place::of(&self.database).await,
            },
        }
    }

    /// The primary that `postgres.url` leads to now, and the walsender that has the fleet's slot there.
    pub async fn ask(&self) -> Result<(Server, Option<i32>), Problem> {
        let mut sql = self.database.connect().await?;
        let found = async {
            let server = Server::inspect(&mut sql).await?;
            server.is_primary().ok_or(Problem::Standby)?;
            Ok((server, SlotState::read(&mut sql, &self.slot).await?.and_then(|slot| slot.streamer())))
        };
        let found = found.await;
        let _ = bounded(sql.close()).await;
        found
    }
}
