//! The request path.
//!
//! ```text
//! handle ─▶ lookup ─▶ read: barrier ─▶ guard ─▶ flight: Redis ─▶ lock ─▶ fetch ─▶ origin
//!    └─▶ pass ─▶ origin ─▶ barrier, after a write
//! ```
//!
//! `lookup`, `read`, `flight`, `fence` and `guard` decide what may be served. `fetch`, `pass` and `reply` speak HTTP.

mod audit;
mod cors;
mod explain;
mod fence;
mod fetch;
mod flight;
mod guard;
mod keep;
mod limits;
mod lookup;
mod pass;
mod prepared;
mod purge;
mod read;
mod reason;
mod record;
mod reply;
mod route;
mod send;
mod shadow;
mod sharing;
mod splits;
mod sql_tables;
mod tally;
mod turn;
mod unshared;
mod visit;

use std::cell::RefCell;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::{Either, FutureExt};
use http::{Method, Request, Response};
use http_body::Body as _;
use hyper::body::Incoming;
use parking_lot::Mutex;

pub use self::audit::Findings;
pub use self::explain::{Explanation, Question};
use self::fetch::Fill;
pub use self::purge::{Purge, PurgeError};
pub use self::reason::Reason;
use self::reply::Reply;
pub use self::route::RouteState;
pub use self::tally::Tally;
use self::visit::Visit;
use crate::cache::{Flights, Memory, Progress, Tokens};
use crate::clock::Moment;
use crate::config::{Config, Counted, Route};
use crate::feed::Feed;
use crate::fleet::Fleet;
use crate::guard::{Guards, Samples};
use crate::http::{Body, buffer, conditional, forward};
use crate::limit::{Charges, Limiter};
use crate::origin::{Admission, Origin};
use crate::route::{Router, Standing};
use crate::server::{Client, Refusal};
use crate::shadow::Survey;
use crate::sql::SqlRoutes;
use crate::traffic::Counts;

/// The parts of an instance that outlive a reload of its config.
pub struct Core {
    pub memory: Memory,
    pub tokens: Arc<Tokens>,
    pub feed: Option<Arc<Feed>>,
    pub guards: Arc<Guards>,
    pub fleet: Option<Arc<Fleet>>,
    pub sql: Option<SqlRoutes>,
    pub admission: Arc<Admission>,
    pub traffic: Traffic,
    /// Present in shadow mode.
    pub shadow: Option<Survey>,
}

/// What is under way or was lately seen, whatever the route.
#[derive(Default)]
pub struct Traffic {
    flights: Flights<flight::Landing>,
    unshared: unshared::Unshared,
    read_ahead: buffer::ReadAhead,
    samples: Samples,
    allowed: cors::Allowed,
    last_fetches: splits::LastFetches,
    /// Stands in for the feed's when there is no database.
    no_progress: Progress,
    pub off_route: Tally,
    pub counts: Counts,
}

/// Serves requests by one version of the config.
pub struct Proxy {
    pub config: Config,
    pub core: Arc<Core>,
    pub router: Router,
    /// In the order of `config.routes`.
    pub routes: Vec<Arc<RouteState>>,
    pub off_route_splits: splits::Splits,
    origin: Option<Arc<Origin>>,
    limiter: Limiter,
}

/// What is left to do after the steps that need no waiting.
enum Next {
    Reply(Reply),
    Charge(Charges),
    /// A strict read, with its key.
    Confirm(Vec<u8>),
    Fill(Fill),
    Pass(Reason),
    /// Off a route, and lately found not to be cacheable.
    PassAgain(Reason, unshared::Mark),
    Shadow,
}

impl Proxy {
    /// Routes that `before` had unchanged keep their state, and so their entries.
    pub fn new(config: Config, core: Arc<Core>, origin: Option<Arc<Origin>>, before: Option<&Self>) -> Self {
        let state = |route: &Route| {
            let mut known =
                before.into_iter().flat_map(|before| before.config.routes.iter().zip(&before.routes));
            let same =
                known.find(|(old, _)| old.fingerprint == route.fingerprint && old.guard == route.guard);
            same.map_or_else(|| Arc::new(RouteState::new(route, &core)), |(_, state)| state.clone())
        };
        let routes = config.routes.iter().map(state).collect();
        if let Some(feed) = &core.feed {
            let max_staleness = config.routes.iter().map(|route| route.policy.max_staleness).min();
            feed.need(config.routes.iter().flat_map(route::wants), max_staleness.unwrap_or(Duration::MAX));
        }
        let limiter = Limiter::new(&config, core.fleet.clone(), before.map(|before| &before.limiter));
        Self {
            router: Router::new(&config),
            config,
            core,
            routes,
            off_route_splits: Default::default(),
            origin,
            limiter,
        }
    }

    /// Puts a new proxy in the place of the current one, if `wanted` says so of that. Making a proxy tells the feed
    /// what to follow, so were two made at once, the feed could be left following the loser's tables.
    pub fn replace(
        current: &ArcSwap<Self>,
        config: Config,
        origin: Option<Arc<Origin>>,
        wanted: impl FnOnce(&Arc<Self>) -> bool,
    ) {
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, before) = (TURN.lock(), current.load_full());
        if wanted(&before) {
            current.store(Arc::new(Self::new(config, before.core.clone(), origin, Some(&before))));
        }
    }

    /// A memory hit is answered on the spot. All else goes on in a future of its own, which keeps this one small.
    pub fn handle(
        self: &Arc<Self>,
        request: Request<Incoming>,
        client: &Client,
        refusal: Option<Refusal>,
    ) -> impl Future<Output = Response<Body>> + use<> {
        let (request, body) = request.into_parts();
        let route = self.router.find(&request.uri);
        let mut visit =
            Visit { request, client: *client, began: Moment::now(), route, standing: Standing::Anonymous };
        if let Some(refusal) = refusal {
            return Either::Left(ready(self.turn_away(&visit, refusal)));
        }
        let has_body = !body.is_end_stream();
        let mut next = match self.charges(&visit, Counted::Requests) {
            _ if self.core.shadow.is_some() => Next::Shadow,
            Some(charges) => Next::Charge(charges),
            None => self.begin(&mut visit, has_body),
        };
        if let Next::Reply(reply) = next {
            return Either::Left(ready(self.finish(&visit, reply)));
        }
        let (proxy, cross_origin) = (self.clone(), self.cross_origin(&visit));
        let rest = async move {
            let mut reply = loop {
                match next {
                    Next::Reply(reply) => break reply,
                    Next::Charge(charges) => {
                        next = proxy.begin_if_allowed(&mut visit, has_body, charges).await
                    }
                    Next::Confirm(key) => next = proxy.confirm(&visit, key).await,
                    Next::Fill(fill) => break proxy.read(&visit, fill).await,
                    Next::Pass(reason) => break Box::pin(proxy.pass(&mut visit, body.into(), reason)).await,
                    Next::PassAgain(reason, mark) => {
                        break Box::pin(proxy.pass_again(&mut visit, reason, mark)).await;
                    }
                    Next::Shadow => break Box::pin(proxy.shadow(&mut visit, body.into(), has_body)).await,
                }
            };
            proxy.core.traffic.allowed.settle(&cross_origin, &mut reply);
            proxy.finish(&visit, reply)
        };
        Either::Right(rest.boxed())
    }

    fn begin(self: &Arc<Self>, visit: &mut Visit, has_body: bool) -> Next {
        thread_local! {
            static KEY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
        }
        KEY.with_borrow_mut(|key| {
            key.clear();
            match self.key(visit, has_body, key) {
                Some(reason) => Next::Pass(reason),
                None if self.is_strict(visit) => Next::Confirm(key.clone()),
                None => self.look(visit, key, visit.began),
            }
        })
    }

    /// Writes the request's key, or says why it has nothing to do with the cache.
    fn key(&self, visit: &mut Visit, has_body: bool, key: &mut Vec<u8>) -> Option<Reason> {
        let (request, tls) = (&visit.request, visit.client.tls);
        if request.method != Method::GET && request.method != Method::HEAD {
            return Some(Reason::Method);
        }
        if has_body
            || forward::upgrade(&request.headers).is_some()
            || conditional::is_for_origin(&request.headers)
        {
            return Some(Reason::Unusual);
        }
        let Some(found) = visit.route else {
            if self.router.key_off_route(request, tls, key) {
                visit.standing = Standing::Bypass;
            }
            return None;
        };
        if !self.router.route(found).cache {
            return Some(Reason::Uncached);
        }
        visit.standing = self.router.key(found, request, tls, key);
        match visit.standing {
            Standing::Bypass => Some(Reason::Credentials),
            Standing::Anonymous if self.is_personal(visit) => {
                self.router.prepare_fill(found, &mut visit.request);
                Some(Reason::Personal)
            }
            _ => None,
        }
    }

    #[cold]
    fn turn_away(&self, visit: &Visit, refusal: Refusal) -> Response<Body> {
        let mut response = refusal.response(visit.request.version);
        self.core.traffic.allowed.grant(&self.cross_origin(visit), &mut response);
        response
    }

    fn finish(&self, visit: &Visit, reply: Reply) -> Response<Body> {
        self.record(visit, &reply);
        reply.response
    }

    fn route(&self, visit: &Visit) -> Option<(&Route, &Arc<RouteState>)> {
        visit.route.map(|found| (self.router.route(found), &self.routes[found.index]))
    }
}
