//! Responses to clients. Each is made here, so each says why it is what it is.

use std::sync::Arc;

use http::header::AGE;
use http::{HeaderMap, Response, StatusCode};

use super::{Reason, Visit, prepared};
use crate::cache::Entry;
use crate::clock::Moment;
use crate::http::{Body, problem, reply};
use crate::origin;

pub struct Reply {
    pub response: Response<Body>,
    pub reason: Reason,
    /// seawall made it up, where the origin gave no answer.
    pub is_own_error: bool,
}

impl Reply {
    pub fn new(mut response: Response<Body>, reason: Reason) -> Self {
        reason.mark(response.headers_mut(), None);
        Self { response, reason, is_own_error: false }
    }

    pub fn own_error(response: Response<Body>, reason: Reason) -> Self {
        Self { is_own_error: true, ..Self::new(response, reason) }
    }

    pub fn from_entry(visit: &Visit, entry: &Arc<Entry>, reason: Reason, now: Moment) -> Self {
        let (life, age) = (&entry.life, now.since(entry.life.born).as_secs());
        let complete = |mut headers: HeaderMap| {
            if age > 0 || reason.is_hit() {
                headers.insert(AGE, age.into());
            }
            let ttl = life.fresh_until.since(life.born).as_secs() as i64 - age as i64;
            reason.mark(&mut headers, (life.fresh_until != Moment::NEVER).then_some(ttl));
            headers
        };
        let headers = match reason {
            Reason::Memory => prepared::headers(entry, age, complete),
            _ => complete(entry.response.headers()),
        };
        let (request, stored) = (&visit.request, &entry.response);
        Self {
            response: reply::from_stored(
                &request.method,
                &request.headers,
                stored.status(),
                headers,
                stored.body(),
            ),
            reason,
            is_own_error: false,
        }
    }

    /// For the client whose request made the entry, and who alone gets the headers that are about that request.
    pub fn from_own_fill(visit: &Visit, entry: &Arc<Entry>, own_headers: HeaderMap, reason: Reason) -> Self {
        let mut reply = Self::from_entry(visit, entry, reason, Moment::now());
        reply.response.headers_mut().extend(own_headers);
        reply
    }

    pub fn problem(status: StatusCode, detail: &str, reason: Reason) -> Self {
        Self::own_error(problem::response(status, detail), reason)
    }

    /// The one place where the origin's errors become HTTP. Their causes go to the log only.
    pub fn failure(error: &origin::Error) -> Self {
        let (status, detail) = (error.status(), error.to_string());
        let reason = match error {
            origin::Error::Saturated => Reason::Saturated,
            origin::Error::CircuitOpen => Reason::CircuitOpen,
            origin::Error::Status(_) => Reason::Status,
            _ => Reason::OriginError,
        };
        tracing::debug!(cause = std::error::Error::source(error), "{error}");
        match error.retry_after() {
            Some(wait) => Self::own_error(problem::retry_after(status, &detail, wait), reason),
            None => Self::problem(status, &detail, reason),
        }
    }
}
