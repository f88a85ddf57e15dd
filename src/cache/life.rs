//! How long an entry lasts if nothing invalidates it.

use std::time::Duration;

use http::StatusCode;

use crate::clock::Moment;
use crate::config;
use crate::http::policy::Policy;

/// The longest that a per-user response is kept: a session can end without any row changing.
const PER_USER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Fresh,
    /// Served while one refresh runs.
    Grace,
    /// Served only when the origin fails.
    Backup,
    Expired,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Life {
    /// When its age was zero.
    pub born: Moment,
    pub fresh_until: Moment,
    pub grace_until: Moment,
    pub backup_until: Moment,
}

impl Life {
    /// Off a route, the origin alone decides (RFC 9111 §4.2, RFC 5861).
    pub fn standard(terms: &Policy, received: Moment) -> Self {
        let (grace, backup) = (terms.stale_while_revalidate, terms.stale_if_error);
        let born = received - terms.initial_age;
        let fresh_until = born + terms.lifetime.unwrap_or_default();
        let grace_until = fresh_until + grace.unwrap_or_default();
        Self {
            born,
            fresh_until,
            grace_until,
            backup_until: grace_until.max(fresh_until + backup.unwrap_or_default()),
        }
    }

    /// On a route, its settings apply unless the origin gives a lifetime. That is a limit, which nothing but the origin's
    /// own stale allowances extends. `luck` is a random number from 0 to 1.
    pub fn on_route(
        terms: &Policy,
        route: &config::Policy,
        status: StatusCode,
        received: Moment,
        luck: f64,
    ) -> Self {
        if terms.lifetime.is_some() {
            return Self::standard(terms, received);
        }
        let missing = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE);
        let ttl = if missing { Some(route.not_found_ttl) } else { route.ttl };
        let born = received - terms.initial_age;
        let fresh_until = ttl.map_or(Moment::NEVER, |ttl| received + ttl + ttl.mul_f64(route.jitter * luck));
        if terms.must_revalidate {
            return Self { born, fresh_until, grace_until: fresh_until, backup_until: fresh_until };
        }
        // A response that was never fresh has nothing to be graceful about.
        let grace = if fresh_until > received { route.grace } else { Duration::ZERO };
        let grace_until = fresh_until + terms.stale_while_revalidate.unwrap_or(grace);
        let backup_until =
            terms.stale_if_error.map_or(grace_until + route.backup, |extra| fresh_until + extra);
        Self { born, fresh_until, grace_until, backup_until: backup_until.max(grace_until) }
    }

    /// Cut down for a response to one user, whose token is valid for `token_left` more.
    pub fn per_user(self, asked: Moment, token_left: Option<Duration>) -> Self {
        let end = self.fresh_until.min(asked + token_left.unwrap_or(PER_USER).min(PER_USER));
        Self { born: self.born, fresh_until: end, grace_until: end, backup_until: end }
    }

    pub fn stage(&self, now: Moment) -> Stage {
        if now < self.fresh_until {
            Stage::Fresh
        } else if now < self.grace_until {
            Stage::Grace
        } else if now < self.backup_until {
            Stage::Backup
        } else {
            Stage::Expired
        }
    }
}
