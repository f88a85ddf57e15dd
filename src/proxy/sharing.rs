//! Shared fills. What a route shares is fetched as nobody in particular, and what it cannot share as the client.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderName, StatusCode};

use super::fetch::{Fetched, Fill};
use super::unshared::Event;
use super::{Proxy, Reason, Reply, Visit};
use crate::http::Body;
use crate::http::vary::Vary;
use crate::origin;
use crate::route::Standing;

/// How far a route's shared fills that were thrown away may outnumber the rest before they count as the rule.
const WASTEFUL: u8 = 4;
/// So many letters and digits in a row, unless all are small letters, may be the token of a link that works once.
const TOKEN_LENGTH: usize = 12;

/// What a route has learned about its shared fills, so that it seldom asks the origin twice.
#[derive(Default)]
pub struct Sharing {
    /// The headers about the client that the last response's `Vary` named.
    varies_by: ArcSwap<Vec<HeaderName>>,
    /// One up for each shared fill that was thrown away, and one down for each other.
    waste: AtomicU8,
}

/// Whose request a fill is.
#[derive(PartialEq)]
pub enum Sender {
    Client,
    /// Of the headers about the client, it has only these, by which the response is expected to vary.
    Nobody {
        shown: Arc<Vec<HeaderName>>,
    },
}

impl Sharing {
    pub fn count(&self, fetched: &Fetched) {
        let step = |waste: u8| match fetched {
            Fetched::Discarded(..) => (waste < 2 * WASTEFUL).then_some(waste + 1),
            // A client has had to make do with nobody's session, and the next should not.
            Fetched::Unshared(reply) if matches!(reply.reason, Reason::SetCookie | Reason::Token) => {
                Some(waste.max(WASTEFUL))
            }
            _ => waste.checked_sub(1),
        };
        let _ = self.waste.try_update(Relaxed, Relaxed, step);
    }
}

/// Whether a shared fill whose answer cannot be shared is sent again as the client. It is not if the origin may have
/// acted on it, as it does on a link that logs in or confirms an address: a second request would find the link used.
pub fn is_asked_again(visit: &Visit, answer: &http::response::Parts, reason: Reason) -> bool {
    let is_token =
        |word: &str| word.len() >= TOKEN_LENGTH && !word.bytes().all(|byte| byte.is_ascii_lowercase());
    let may_have_acted = reason == Reason::Token
        || answer.headers.contains_key(SET_COOKIE)
        || visit.target().split(|c: char| !c.is_ascii_alphanumeric()).any(is_token);
    reason == Reason::Refused || !(may_have_acted || reason == Reason::Stream)
}

/// Whether the origin will not answer nobody, though it may answer the client.
pub fn is_refusal(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 403 | 406 | 429)
}

impl Proxy {
    pub(super) fn fills_as_nobody(&self, visit: &Visit) -> bool {
        // In shadow mode the response is the client's own. A SQL route reads nothing but what is in the key.
        visit.standing == Standing::Anonymous
            && self.core.shadow.is_none()
            && self.route(visit).is_some_and(|(route, _)| !route.policy.fill_as_client && route.sql.is_none())
    }

    pub(super) fn sender(&self, visit: &Visit, fill: &Fill) -> Sender {
        match (self.route(visit).filter(|_| !fill.as_client && self.fills_as_nobody(visit)), &fill.stale) {
            (None, _) => Sender::Client,
            (Some(_), Some(stale)) if stale.variant.is_none() => Sender::Nobody { shown: Arc::default() },
            (Some(_), Some(stale)) => {
                Sender::Nobody { shown: self.hidden_in_vary(visit, &stale.response.headers()).into() }
            }
            (Some((_, state)), None) => Sender::Nobody { shown: state.sharing.varies_by.load_full() },
        }
    }

    /// Who the fill should have been sent as, if its response varies by other headers than were shown. Such a response
    /// is either not the client's variant, or was made with headers that its variant does not name.
    pub(super) fn better_sender(
        &self,
        visit: &Visit,
        sender: &Sender,
        response: &HeaderMap,
    ) -> Option<Sender> {
        let (Sender::Nobody { shown }, Some((_, state))) = (sender, self.route(visit)) else { return None };
        let named = self.hidden_in_vary(visit, response);
        if named != **state.sharing.varies_by.load() {
            state.sharing.varies_by.store(named.clone().into());
        }
        (named != **shown).then(|| Sender::Nobody { shown: named.into() })
    }

    fn hidden_in_vary(&self, visit: &Visit, response: &HeaderMap) -> Vec<HeaderName> {
        let is_hidden = |name: &&HeaderName| visit.route.is_some_and(|found| self.router.hides(found, name));
        Vary::of(response).unwrap_or_default().names().iter().filter(is_hidden).cloned().collect()
    }

    /// Why a shared fill for this request would most likely be thrown away.
    pub(super) fn why_not_to_fill(&self, visit: &Visit, fill: &Fill) -> Option<Reason> {
        let (_, state) = self.route(visit).filter(|_| self.fills_as_nobody(visit))?;
        let unshared = &self.core.traffic.unshared;
        let mark = unshared.mark(visit, &fill.key);
        match unshared.why(mark) {
            // Any client may have these, though no two can share a fetch.
            Some(Reason::Stream | Reason::TooLarge) => None,
            Some(Reason::NoCache) if fill.stale.is_some() => None,
            Some(reason) => Some(reason),
            // Where most are thrown away, a key gets one only once it is asked for again.
            None => {
                let is_wasteful = state.sharing.waste.load(Relaxed) >= WASTEFUL;
                let is_new = || {
                    fill.stale.is_none() && fill.sample.is_none() && unshared.is_first(Event::Request, mark)
                };
                (is_wasteful && is_new()).then_some(fill.reason)
            }
        }
    }

    /// Sends the client's own request, whose answer nobody else gets. `after_fill` says that this request's shared fill
    /// has just been thrown away, for `reason`.
    pub(super) async fn ask_as_client(
        &self,
        visit: &Visit,
        fill: &Fill,
        reason: Reason,
        after_fill: bool,
    ) -> Reply {
        let response = match self.forward(&mut self.as_keyed(visit), Body::Empty).await {
            Ok(response) => response,
            Err(error) => return Reply::failure(&error),
        };
        let unshared = &self.core.traffic.unshared;
        let mark = unshared.mark(visit, &fill.key);
        let reason = match (
            self.terms(visit, SystemTime::now(), response.status(), response.headers()),
            unshared.why(mark),
        ) {
            (Err(why), known) => {
                // While clients' own answers cannot be shared, a shared fill would be wasted.
                if !origin::says_nothing(response.status()) {
                    unshared.insert(mark, known.unwrap_or(why.into()));
                }
                if known.is_some() { reason } else { why.into() }
            }
            (Ok(_), None) => reason,
            // Either the page has changed, as when it is published, or the origin treats this client better than nobody.
            // One more shared fill tells which, unless one has only just been turned away.
            (Ok(_), Some(why)) => {
                let was_turned_away = matches!(why, Reason::Status | Reason::Refused);
                if after_fill && was_turned_away {
                    unshared.is_first(Event::Retry, mark);
                } else if !after_fill && unshared.is_first(Event::Retry, mark) {
                    unshared.remove(mark);
                }
                if was_turned_away { Reason::Refused } else { reason }
            }
        };
        Reply::new(response, reason)
    }
}
