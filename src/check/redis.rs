//! Whether an instance could use this Redis, and how much of it.

use bytesize::ByteSize;

use super::report::{Level, Report};
use crate::config::{Config, Redis};
use crate::fleet::{self, Budget, Gate, Inspection, NO_ROOM, Obstacle, Space};

pub async fn check(config: &Config, redis: &Redis) -> Report {
    let mut report = Report::default();
    let place = redis.sentinels.iter().chain(&redis.cluster).chain(&redis.url).next();
    let place = place.map_or_default(ToString::to_string);
    let Inspection { round_trip, space, obstacle } = match fleet::inspect(config, redis).await {
        Ok(inspection) => inspection,
        Err(error) => {
            report.add(Level::Error, format!("Redis at {place}: {error:#}"));
            return report;
        }
    };
    if Gate::is_slow(round_trip, redis.timeout) {
        report.add(
            Level::Error,
            format!(
                "Redis at {place} takes {round_trip:.0?} to answer, which is over half of redis.timeout, so requests \
                 would go on without it. Use a nearer one, or set redis.timeout = \"{}ms\"",
                (3 * round_trip).as_millis() + 1
            ),
        );
    } else {
        report.add(Level::Ok, format!("Redis answers at {place}"));
    }
    if let Some(obstacle) = obstacle {
        // A move to another Redis passes through this state, and ends it by stopping the old instances.
        let level = if obstacle == Obstacle::OtherRedis { Level::Warning } else { Level::Error };
        report.add(level, format!("an instance would stay out of the fleet, since {obstacle}"));
    }
    describe_budget(redis.memory, space, &mut report);
    report
}

fn describe_budget(setting: Option<u64>, space: Space, report: &mut Report) {
    let budget = Budget::new(setting, space, 0);
    let size = ByteSize(budget.entries);
    match space {
        Space::Unknown if setting.is_none() => report.add(Level::Warning, budget.blind_advice()),
        _ if !budget.has_room() => report.add(Level::Warning, format!("Redis: {NO_ROOM}")),
        Space::Limited { free, shards, .. } if budget.entries as i64 > free.saturating_mul(shards) => report.add(
            Level::Warning,
            format!(
                "redis.memory is {size}, more than Redis has free just now. If other keys are what fills it, they \
                 will be evicted or refused. Without that setting seawall takes only a share of what is free"
            ),
        ),
        _ => report.add(Level::Ok, format!("entries may take {size} in Redis")),
    }
}
