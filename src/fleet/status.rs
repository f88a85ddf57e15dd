//! What `/status` shows of the fleet.

use std::time::Duration;

use serde::Serialize;

use super::{Fleet, NO_ROOM, Report};

#[derive(Serialize)]
pub struct FleetStatus {
    /// `leader`, `follower`, or `alone` while it stays out.
    pub role: &'static str,
    pub leader_heard: bool,
    /// Why requests are doing without Redis.
    pub redis_problem: Option<String>,
    pub redis_failures: u64,
    /// What entries may take in Redis just now.
    pub redis_budget_bytes: Option<u64>,
    pub retry_queue: QueueStatus,
}

#[derive(Serialize)]
pub struct QueueStatus {
    pub depth: usize,
    pub oldest_ms: u64,
    pub failures: u64,
}

impl Fleet {
    pub fn status(&self) -> FleetStatus {
        let report = self.report(|report| report.clone());
        let (redis_problem, redis_failures) = self.store.gate.health();
        let budget = self.store.budget();
        let no_room = || budget.filter(|budget| !budget.has_room()).map(|_| NO_ROOM.into());
        let oldest_ms = self.standing.lock().unrecorded_since.elapsed().as_millis() as u64;
        FleetStatus {
            role: match report {
                Report { obstacle: Some(_), .. } => "alone",
                Report { leading: true, .. } => "leader",
                _ => "follower",
            },
            leader_heard: report.leading || self.heard.get().elapsed() < Duration::from_secs(1),
            redis_problem: report
                .obstacle
                .map(|obstacle| obstacle.to_string())
                .or(redis_problem)
                .or_else(no_room),
            redis_budget_bytes: budget.map(|budget| budget.entries),
            redis_failures,
            retry_queue: QueueStatus { depth: report.queued, oldest_ms, failures: report.append_failures },
        }
    }
}
