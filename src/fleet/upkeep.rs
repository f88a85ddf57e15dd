//! Keeping the budget in step with what Redis has free.

use std::time::Duration;

use super::budget::{Budget, NO_ROOM, Space};
use super::index::Addition;
use super::link::Connection;
use super::{CONTROL_TIMEOUT, Fleet};
use crate::clock::Moment;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// For the leader under a `maxmemory`. The application may grow fast, and Redis does not wait for seawall to make way.
const CLOSE_LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// Each refusal of INFO goes into Redis's ACL log.
const BLIND_LOOK_INTERVAL: Duration = Duration::from_secs(30);

/// Works the budget out anew from what Redis has free, and evicts what is over it.
///
/// It asks through the subscriber's connection, which keeps that connected to the primary.
pub async fn keep_budget(fleet: &Fleet) {
    let (store, probe) = (&fleet.store, fleet.keys.control("probe"));
    let mut refused_at = Moment::LONG_AGO;
    loop {
        let is_blind = refused_at.elapsed() < BLIND_LOOK_INTERVAL;
        let look = async |redis: Connection| {
            // In this order, a fill in between makes the budget smaller and not larger.
            let held = store.held(redis.clone()).await?;
            Ok((held, if is_blind { Space::Unknown } else { Space::read(redis).await? }))
        };
        let looked = async {
            store.subscriber.probe(&probe, CONTROL_TIMEOUT).await?;
            store.subscriber.run(CONTROL_TIMEOUT, look).await
        };
        let Ok((held, space)) = looked.await else {
            tokio::time::sleep(CLOSE_LOOK_INTERVAL).await;
            continue;
        };
        let budget = Budget::new(store.memory, space, held);
        let earlier = store.budget.send_replace(Some(budget));
        if space == Space::Unknown && !is_blind {
            refused_at = Moment::now();
            if earlier != Some(budget) && store.memory.is_none() {
                tracing::warn!("{}", budget.blind_advice());
            }
        } else if !budget.has_room() && earlier.is_none_or(|earlier| earlier.has_room()) {
            tracing::warn!("Redis: {NO_ROOM}");
        }

        let is_leading = fleet.report(|report| report.leading);
        let is_limited = matches!(space, Space::Limited { .. });
        let next = Moment::now() + if is_leading && is_limited { CLOSE_LOOK_INTERVAL } else { LOOK_INTERVAL };
        if held > budget.entries || is_leading && held > 0 {
            while store.account(Addition::default()).await.is_some_and(|evicted| evicted > 0)
                && Moment::now() < next
            {}
        }
        next.reached().await;
    }
}
