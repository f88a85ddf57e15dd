//! Refusing requests for rows that do not exist, and checking now and then that the origin agrees.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::{Proxy, Reason, Reply, Visit};
use crate::cache::Tag;
use crate::clock::Moment;
use crate::config::GuardResponse;
use crate::guard::Guard;
use crate::http::{problem, reply};
use crate::route::Standing;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub enum Verdict {
    /// The row may exist, or the guard cannot say.
    Pass,
    Missing,
    /// It is missing, but this request goes on, to see what the origin says.
    Check(Arc<Guard>, Tag),
}

impl Proxy {
    pub(super) async fn guard(&self, visit: &Visit) -> Verdict {
        let Some((guard, key)) = self.missing_key(visit) else { return Verdict::Pass };
        let Some((feed, (route, state))) = self.core.feed.as_ref().zip(self.route(visit)) else {
            return Verdict::Pass;
        };
        if !guard.confirms_missing(feed, key, visit.began, route.policy.max_staleness).await {
            Verdict::Pass
        } else if state.guard_checked.claim(visit.began, CHECK_INTERVAL) {
            Verdict::Check(guard, key)
        } else {
            Verdict::Missing
        }
    }

    pub(super) fn missing_key(&self, visit: &Visit) -> Option<(Arc<Guard>, Tag)> {
        let (route, state) = self.route(visit).filter(|_| visit.standing == Standing::Anonymous)?;
        let guard = self.core.guards.get(state.guard.filter(|_| state.misread.get().is_none())?)?;
        let key =
            guard.missing(&self.router.values(visit.route?, route.guard.as_ref()?, &visit.request)?)?;
        Some((guard, key))
    }

    pub(super) fn refusal(&self, visit: &Visit) -> Reply {
        static DEFAULT: std::sync::LazyLock<Bytes> =
            std::sync::LazyLock::new(|| problem::body(StatusCode::NOT_FOUND, "There is no such resource."));
        let (status, body, content_type) = match self.route(visit).map(|(route, _)| &route.guard_response) {
            Some(GuardResponse { status, body: Some(body), content_type }) => {
                (*status, body.clone().into(), content_type.clone())
            }
            other => (
                other.map_or(404, |other| other.status),
                DEFAULT.clone(),
                HeaderValue::from_static(problem::MEDIA_TYPE),
            ),
        };
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::NOT_FOUND);
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type)]);
        Reply::new(
            reply::from_stored(&visit.request.method, &HeaderMap::new(), status, headers, body),
            Reason::Guard,
        )
    }

    /// Switches the route's guard off for good if the origin has a resource for a key that no row has.
    pub(super) fn check_guard(&self, visit: &Visit, verdict: Verdict, reply: &Reply) {
        let (Verdict::Check(guard, key), Some((route, state))) = (verdict, self.route(visit)) else { return };
        let status = reply.response.status();
        // An origin may redirect before it looks at any row, and a stored copy may be from before the row went.
        if !status.is_success() || status == route.guard_response.status || reply.reason.is_hit() {
            return;
        }
        let why = format!(
            "the origin answered {} for {:?}, although no row has that {}. The guard is off, and the dependencies \
             on its key cover their whole tables. Give the route a `params` pattern that picks out the key",
            status.as_u16(),
            visit.request.uri.path(),
            guard.shape,
        );
        let (core, state, path) = (self.core.clone(), state.clone(), route.path.as_str().to_owned());
        let answered = Moment::now();
        // The row may have come since the verdict. Finding out takes a heartbeat, which the client need not wait for.
        tokio::spawn(async move {
            let Some(feed) = &core.feed else { return };
            if guard.never_had(feed, key, answered).await && state.misread.set(why.clone()).is_ok() {
                tracing::error!(route = path, "{why}");
                core.purge_soon(vec![state.tag]);
            }
        });
    }
}
