//! Taking the slot when the leader has gone quiet. Postgres decides who gets it; Redis only thins out the tries.

use std::time::Duration;

use super::chain::{self, Chain, KEEPALIVE, Signature};
use super::eviction::{EVICT_AFTER, Holder};
use super::outside::Obstacle;
use super::{CONTROL_TIMEOUT, Fleet, place};
use crate::clock::Moment;
use crate::feed::{Plan, Session};
use crate::postgres::Problem;

const SILENCE: Duration = KEEPALIVE.saturating_mul(4);
const TURN: Duration = Duration::from_millis(200);

/// What an instance begins to lead with.
pub struct Mandate {
    pub session: Session,
    /// As it was just before the slot was taken, or `None` if Redis could not be used.
    pub chain: Option<Chain>,
    pub signature: Signature,
    /// Whether the chain was another database's until now.
    pub displaces: bool,
}

/// Returns once this instance has the slot, or has found that it must stay out.
///
/// `dead_end` is the plan of a session that cannot be resumed. Once another leader has started afresh, the chain has
/// another plan.
pub async fn campaign(fleet: &Fleet, dead_end: Option<Plan>) -> Result<Mandate, Obstacle> {
    let mut campaign = Campaign { fleet, dead_end, holder: None };
    loop {
        while fleet.heard.get().elapsed() < SILENCE {
            campaign.holder = None;
            fleet.feed.report(|report| report.trouble = None);
            tokio::time::sleep(KEEPALIVE / 2).await;
        }
        let chain = fleet.writable_chain(&fleet.control).await;
        // Without Redis to share out the turns, a large fleet must not storm Postgres.
        let pause = if chain.is_some() { TURN } else { 10 * TURN };
        if let Some(mandate) = campaign.stand(chain).await? {
            return Ok(mandate);
        }
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
    }
}

struct Campaign<'a> {
    fleet: &'a Fleet,
    dead_end: Option<Plan>,
    /// The walsender that has been in the way, and since when.
    holder: Option<(i32, Moment)>,
}

impl Campaign<'_> {
    /// One try.
    async fn stand(&mut self, chain: Option<Chain>) -> Result<Option<Mandate>, Obstacle> {
        let (fleet, settings) = (self.fleet, self.fleet.feed.settings());
        let (mut resume, mut displaces) = (None, false);
        if let Some(chain) = &chain {
            match (fleet.source.vet(chain).await, &chain.state) {
                (_, None) => {}
                (Ok(Some(ours)), Some((_, state))) => {
                    let is_dead_end = Some(&state.plan) == self.dead_end.as_ref();
                    resume = (!is_dead_end).then(|| (ours.database, state.clone()));
                }
                (verdict, Some(_)) if self.is_abandoned(chain, verdict.clone().err()).await? => {
                    displaces = true
                }
                _ => return Ok(None),
            }
            if !fleet.store.gate.is_admitted() {
                fleet.source.scope_without_leader().await.inspect(|scope| fleet.store.enter(*scope));
            }
            if !take_turn(fleet).await {
                return Ok(None);
            }
        }

        let opening = Session::open(&fleet.feed, &settings.slot, resume.clone());
        match tokio::join!(opening, place::of(&settings.database)) {
            (Ok(session), place) => {
                let (database, walsender) = (session.database(), session.walsender());
                let scope = fleet.source.scope_on(database);
                let signature = Signature { term: fastrand::u64(..), database, place, scope, walsender };
                return Ok(Some(Mandate { session, chain, signature, displaces }));
            }
            (Err(Problem::SlotTaken), _) if chain.is_some() => self.contest().await?,
            (Err(Problem::SlotTaken), _) => self.holder = None,
            (Err(problem), _) => {
                if let Some((_, resume)) = resume.filter(|_| problem.rules_out_resuming()) {
                    self.dead_end = Some(resume.plan);
                }
                fleet.feed.failed(&problem);
            }
        }
        Ok(None)
    }

    /// Whether a chain that is not known to be ours has lost its leader. `doubt` is why Postgres could not tell.
    async fn is_abandoned(&self, chain: &Chain, doubt: Option<Problem>) -> Result<bool, Obstacle> {
        doubt.as_ref().inspect(|problem| self.fleet.feed.failed(problem));
        match chain::next_head(&self.fleet.control, &self.fleet.keys, chain).await {
            Ok(None) => Ok(true),
            Ok(Some(next)) if doubt.is_none() && chain.head.is_some_and(|head| next.includes(head)) => {
                Err(Obstacle::OtherDatabase)
            }
            _ => Ok(false),
        }
    }

    /// Deals with an instance that has the slot and is not heard in this Redis.
    async fn contest(&mut self) -> Result<(), Obstacle> {
        let (fleet, known) = (self.fleet, self.holder.take());
        let Ok(Some(mut holder)) = Holder::find(fleet).await else { return Ok(()) };
        let since = known.filter(|(pid, _)| *pid == holder.pid).map_or(Moment::now(), |(_, since)| since);
        self.holder = Some((holder.pid, since));
        if since.max(fleet.heard.get()).elapsed() > EVICT_AFTER {
            (!holder.leads_elsewhere).ok_or(Obstacle::OtherRedis)?;
            if holder.evict(fleet).await.is_err() {
                self.holder = None;
            }
        }
        Ok(())
    }
}

/// Lets about one instance try per turn. If Redis is too full to say, all may.
async fn take_turn(fleet: &Fleet) -> bool {
    let mut set = redis::cmd("SET");
    set.arg(fleet.keys.control("turn")).arg(1).arg("NX").arg("PX").arg(TURN.as_millis() as u64);
    fleet
        .control
        .run(CONTROL_TIMEOUT, async |mut redis| set.query_async(&mut redis).await)
        .await
        .unwrap_or(true)
}
