//! Taking the slot when the leader has gone quiet. Postgres decides who gets it; Redis only thins out the tries.

use std::time::Duration;

use super::chain::{self, Chain, KEEPALIVE};
use super::{CONTROL_TIMEOUT, Fleet};
use crate::clock::Moment;
use crate::feed::{Plan, Session, SlotState};
use crate::postgres::{Problem, bounded};

const SILENCE: Duration = KEEPALIVE.saturating_mul(4);
const TURN: Duration = Duration::from_millis(200);
/// How long an instance may hold the slot without reaching Redis, while others can.
const EVICT_AFTER: Duration = Duration::from_secs(3);

/// Returns once this instance has the slot, with the chain as it was just before.
///
/// `dead_end` is the plan of a session that cannot be resumed. Once another leader has started afresh, the chain has
/// another plan.
pub async fn campaign(fleet: &Fleet, mut dead_end: Option<Plan>) -> (Session, Option<Chain>) {
    let mut holder = None;
    loop {
        while fleet.heard.get().elapsed() < SILENCE {
            holder = None;
            fleet.feed.report(|report| report.trouble = None);
            tokio::time::sleep(KEEPALIVE / 2).await;
        }
        let writable = fleet.redis_is_writable(&fleet.control).await;
        if !writable || take_turn(fleet).await {
            let chain = fleet.control.run(CONTROL_TIMEOUT, |redis| chain::read_head(redis, &fleet.keys));
            let chain = if writable { chain.await.ok() } else { None };
            let state = chain.as_ref().and_then(|chain| chain.state.as_ref());
            let resume = state.map(|(_, resume)| resume).filter(|it| Some(&it.plan) != dead_end.as_ref());
            match Session::open(&fleet.feed, resume.cloned()).await {
                Ok(session) => return (session, chain),
                Err(Problem::SlotTaken) if writable => {
                    holder = evict_if_deaf(fleet, holder).await.ok().flatten()
                }
                Err(Problem::SlotTaken) => holder = None,
                Err(problem) => {
                    if let Some(resume) = resume.filter(|_| problem.rules_out_resuming()) {
                        dead_end = Some(resume.plan.clone());
                    }
                    fleet.feed.failed(&problem);
                }
            }
        }
        // Without Redis to share out the turns, a large fleet must not storm Postgres.
        let pause = if writable { TURN } else { 10 * TURN };
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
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

/// Ends the walsender of a leader that is frozen or cut off from Redis. Returns who holds the slot, since when.
async fn evict_if_deaf(
    fleet: &Fleet,
    known: Option<(i32, Moment)>,
) -> Result<Option<(i32, Moment)>, Problem> {
    let settings = fleet.feed.settings();
    let mut sql = settings.database.connect().await?;
    // While the slot is being created, its holder has nothing to say yet.
    let slot = SlotState::read(&mut sql, &settings.slot).await?.filter(|slot| slot.confirmed.is_some());
    let Some(pid) = slot.and_then(|slot| slot.holder) else { return Ok(None) };
    let since = known.filter(|(known, _)| *known == pid).map_or(Moment::now(), |(_, since)| since);
    if since.max(fleet.heard.get()).elapsed() > EVICT_AFTER {
        tracing::warn!(pid, "the leader is silent, so its stream is being ended");
        let terminate = "select pg_terminate_backend(active_pid) from pg_replication_slots
                         where slot_name = $1::name and active_pid = $2";
        bounded(sqlx::query(terminate).bind(&settings.slot).bind(pid).execute(&mut sql)).await?;
    }
    Ok(Some((pid, since)))
}
