//! An instance that cannot be part of a fleet. It works as one without `[redis]` does, until that changes.

use std::time::Duration;

use tokio::sync::mpsc;

use super::eviction::Holder;
use super::{Fleet, Standing, trial};
use crate::cache::Tag;
use crate::clock::Moment;
use crate::feed::{self, Ask, Plan, SlotState};
use crate::postgres::Problem;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the other fleet must have had no leader. It is long enough for that fleet to replace a frozen one.
const GONE_AFTER: Duration = Duration::from_secs(5);

/// Why an instance stays out.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "the leader in this Redis follows another database than postgres.url names. \
         Give each deployment a `name` of its own"
    )]
    OtherDatabase,
    #[error(
        "the replication slot is held by a fleet of the same `name` that uses another Redis. \
         Give both the same [redis], or each a `name` of its own"
    )]
    OtherRedis,
    #[error("{0}")]
    Refused(String),
}

/// Follows the WAL on a temporary slot of this instance's own, and returns once the obstacle is gone.
pub async fn stay_out(fleet: &Fleet, obstacle: Obstacle, asks: &mut mpsc::Receiver<Ask>) {
    let feed = &fleet.feed;
    tracing::error!("this instance stays out of the fleet, and serves from its own memory: {obstacle}");
    fleet.store.leave();
    *fleet.standing.lock() = Standing::default();
    fleet.report(|report| {
        (report.leading, report.queued, report.obstacle) = (false, 0, Some(obstacle.clone()))
    });
    feed.resume_after_gap(Plan::default());
    tokio::select! {
        () = feed::run_alone(feed, asks) => {}
        () = fleet.guards.build_forever(feed, |_| {}) => {}
        never = drop_unused_slot(fleet), if obstacle != Obstacle::OtherRedis => never,
        () = until_gone(fleet, &obstacle) => {}
    }
    tracing::info!("this instance joins the fleet");
    fleet.report(|report| report.obstacle = None);
    feed.report(|report| {
        *report = feed::Report { invalidations: report.invalidations, ..Default::default() }
    });
    feed.resume_after_gap(Plan::default());
    // It has heard none of the fleet's purges.
    feed.tokens().invalidate(&[Tag::everything()]);
}

/// Whether this is the only instance on its database, so that a purge here leaves no copy anywhere.
pub async fn is_only_instance(fleet: &Fleet) -> Result<bool, Problem> {
    let settings = fleet.feed.settings();
    let mut sql = settings.database.connect().await?;
    Ok(feed::slots_in_use(&mut sql, &settings.name).await?.len() <= 1)
}

async fn until_gone(fleet: &Fleet, obstacle: &Obstacle) {
    let (mut last_head, mut last_seen) = (None, Moment::now());
    while last_seen.elapsed() < GONE_AFTER {
        tokio::time::sleep(LOOK_INTERVAL).await;
        if let Obstacle::Refused(_) = obstacle {
            match trial::run(&fleet.address, &fleet.keys).await {
                Err(failure) if !failure.is_full() => last_seen = Moment::now(),
                _ => return,
            }
            continue;
        }
        // While either server is down there is no fleet to join, and this instance is better off as it is.
        let Some(chain) = fleet.writable_chain(&fleet.control).await else {
            last_seen = Moment::now();
            continue;
        };
        let earlier = std::mem::replace(&mut last_head, chain.head);
        let is_led = earlier.is_some() && earlier != chain.head;
        if is_led && matches!(fleet.source.vet(&chain).await, Ok(Some(_))) {
            return;
        }
        let is_slot_taken = async || {
            Holder::find(fleet).await.map_or(true, |holder| holder.is_some_and(|it| it.leads_elsewhere))
        };
        if is_led || *obstacle == Obstacle::OtherRedis && is_slot_taken().await {
            last_seen = Moment::now();
        }
    }
}

/// A durable slot from before this instance stayed out would hold WAL for nobody. It is dropped once it has been
/// free at two looks in a row, which spares a fleet that is only changing its leader.
async fn drop_unused_slot(fleet: &Fleet) -> ! {
    let (settings, mut was_free) = (fleet.feed.settings(), false);
    let mut look = async || {
        let mut sql = settings.database.connect().await?;
        let Some(slot) = SlotState::read(&mut sql, &settings.slot).await? else { return Ok(true) };
        let stays_free = std::mem::replace(&mut was_free, slot.holder.is_none()) && was_free;
        Ok::<_, Problem>(stays_free && feed::drop_slot(&mut sql, &settings.slot, false).await?)
    };
    loop {
        let is_gone = look().await == Ok(true);
        tokio::time::sleep(if is_gone { 30 * LOOK_INTERVAL } else { LOOK_INTERVAL }).await;
    }
}
