//! Once a second: closes that second's figures, logs a change of state, and now and then reports to the fleet.

use std::sync::Arc;
use std::time::Duration;

use super::health::State;
use super::status::Status;
use crate::instance::Instance;
use crate::traffic::{Health, Member, Overview, Roster, Second, unix_time};

const REPORT_EVERY_SECONDS: u64 = 2;

pub struct Pulse {
    instance: Arc<Instance>,
    name: String,
    roster: Option<Roster>,
}

impl Pulse {
    pub fn new(instance: Arc<Instance>, admin_port: u16) -> Self {
        let host = nix::sys::utsname::uname().map(|system| system.nodename().display().to_string());
        let host = host.unwrap_or_default();
        Self {
            name: format!("{host}:{admin_port}"),
            roster: instance.core.fleet.clone().map(Roster::new),
            instance,
        }
    }

    /// Returns once the instance is stopping, and has left the fleet's list.
    pub async fn run(&self) {
        let reports = async {
            let Some(roster) = &self.roster else { return };
            loop {
                roster.report(&self.member()).await;
                tokio::time::sleep(Duration::from_secs(REPORT_EVERY_SECONDS)).await;
            }
        };
        self.instance
            .stopping
            .run_until_cancelled(async { tokio::join!(self.tick_forever(), reports) })
            .await;
        if let Some(roster) = &self.roster {
            roster.leave().await;
        }
    }

    async fn tick_forever(&self) {
        let mut state = State::Starting;
        loop {
            // Ticks fall in the middle of the clock's seconds, so a little jitter cannot put two in one.
            let wait = 1000 - (unix_time().subsec_millis() + 500) % 1000;
            tokio::time::sleep(Duration::from_millis(wait.into())).await;
            let status = Status::of(&self.instance);
            self.instance.core.traffic.counts.tick(Second {
                at: unix_time().as_secs(),
                requests: status.requests().values().flat_map(|counts| counts.values()).sum(),
                origin: status.origin.fills.admitted + status.origin.passthrough.admitted,
            });
            match (std::mem::replace(&mut state, status.state) == status.state, status.reason) {
                (true, _) => {}
                (false, None) => tracing::info!("live"),
                (false, Some(reason)) => tracing::warn!(reason, "degraded"),
            }
        }
    }

    fn member(&self) -> Member {
        let status = Status::of(&self.instance);
        let owned = |(reason, count): (&str, u64)| (reason.to_owned(), count);
        let requests = status.requests().into_iter().filter(|(_, counts)| !counts.is_empty());
        Member {
            requests: requests
                .map(|(route, all)| (route.to_owned(), all.into_iter().map(owned).collect()))
                .collect(),
            figures: self.instance.core.traffic.counts.figures(),
            health: Health {
                name: self.name.clone(),
                version: status.version.into(),
                uptime_s: status.uptime_s,
                state: status.state.to_string(),
                reason: status.reason,
                role: status.fleet.as_ref().map_or("alone", |fleet| fleet.role).into(),
                retained_wal_bytes: status.feed.and_then(|feed| feed.retained_wal_bytes),
                retry_queue: status.fleet.map_or(0, |fleet| fleet.retry_queue.depth),
            },
        }
    }

    pub async fn overview(&self) -> Overview {
        let others = match &self.roster {
            Some(roster) => roster.others().await,
            None => vec![],
        };
        Overview::of(self.member(), others)
    }
}
