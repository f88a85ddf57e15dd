//! From a request to its route, its cache key and the values of its dependencies.
//!
//! [`Router::find`] and [`Router::key`] run on every memory hit, and allocate nothing for a plain request.

mod cookies;
mod credentials;
mod fill;
#[cfg(test)]
mod fuzz;
mod headers;
mod jwt;
mod key;
pub mod known;
mod parts;
mod path;
mod query;
mod response;
#[cfg(test)]
mod tests;
mod values;

use std::sync::Arc;

use foldhash::HashMap;
use http::Uri;
use wildmatch::WildMatch;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use key::{KeyFields, Standing, key_for_gzip};
pub use parts::{KeyPart, PartKind};
pub use path::Ambiguity;
pub use response::MAX_ROWS;
pub use values::{Unbound, Values};

use crate::config::{Config, Credentials, Paths, Policy, Route, Source};
use cookies::CookieRules;
use credentials::CredentialRules;
use headers::{HeaderRules, Role};
use query::{Found, QueryRules};

pub struct Router {
    paths: Paths,
    routes: Vec<Compiled>,
    off_route: Rules,
    /// Whether any path but `/` ends in a slash.
    has_trailing_slashes: bool,
}

/// A route that [`Router::find`] chose for a request. Its parameters are read from that request when needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    /// Into `Config::routes`.
    pub index: usize,
}

/// Why a request is on no route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unmatched {
    NoRoute,
    /// It would match this route with a trailing slash added or removed.
    TrailingSlash(Match),
    /// It has this route's path, but not the values in its `query`.
    Query(Match),
    /// An origin could read the path as another one.
    Ambiguous(Ambiguity),
}

struct Compiled {
    definition: Route,
    /// Its path ends in `{*rest}`.
    is_catch_all: bool,
    rules: Rules,
}

/// What goes into the keys of one route.
struct Rules {
    /// Stands for the route's definition and `cache.version`.
    namespace: u64,
    headers: Arc<HeaderRules>,
    cookies: CookieRules,
    query: QueryRules,
}

impl Rules {
    /// Nothing is removed from a request on no route, so of `[defaults]` only the lists that remove nothing apply.
    fn off_route(defaults: &Policy, namespace: impl Fn(u64) -> u64) -> Self {
        let Policy { ignore_headers, key_headers, not_credentials, .. } = defaults;
        let credentials = CredentialRules::new(not_credentials);
        Self {
            namespace: namespace(xxh3_64(
                format!("{ignore_headers:?}{key_headers:?}{not_credentials:?}").as_bytes(),
            )),
            headers: Arc::new(HeaderRules::off_route(ignore_headers, key_headers)),
            cookies: CookieRules::new(&[], key_headers.contains(&http::header::COOKIE)),
            query: QueryRules { ignored: vec![], read: vec![], credentials, is_public: false },
        }
    }
}

impl Router {
    pub fn new(config: &Config) -> Self {
        let namespace = |fingerprint| xxh3_64_with_seed(config.cache.version.as_bytes(), fingerprint);
        // Most routes treat headers alike, and one table stays in the processor's cache where a thousand would not.
        let mut tables: HashMap<_, Arc<HeaderRules>> = HashMap::default();
        let plain = HeaderRules::new(&[], &[]);
        let mut compile = |route: &Route| {
            let Policy { ignore_headers, ignore_cookies, ignore_query, key_headers, .. } = &route.policy;
            let mut keyed_headers = key_headers.clone();
            let mut keyed_query: Vec<_> = route.query.keys().cloned().collect();
            for source in route.sources() {
                match source {
                    // Its hash is in the key already, and reading it does not make it any less a credential.
                    Source::Header(name)
                        if plain.role(name.as_str()) == Role::Credential
                            && !ignore_headers.iter().any(|ignored| ignored == name.as_str()) => {}
                    Source::Header(name) => keyed_headers.push(name.clone()),
                    Source::Query(name) => keyed_query.push(name.clone()),
                    _ => {}
                }
            }
            let cookies = CookieRules::new(ignore_cookies, key_headers.contains(&http::header::COOKIE));
            let headers = (tables.entry((ignore_headers.clone(), keyed_headers)))
                .or_insert_with_key(|(ignored, keyed)| Arc::new(HeaderRules::new(ignored, keyed)));
            let query = QueryRules {
                ignored: ignore_query.iter().map(|glob| WildMatch::new(glob)).collect(),
                read: keyed_query,
                credentials: CredentialRules::new(&route.policy.not_credentials),
                is_public: route.policy.credentials == Credentials::Public,
            };
            let rules =
                Rules { namespace: namespace(route.fingerprint), headers: headers.clone(), cookies, query };
            Compiled { definition: route.clone(), is_catch_all: route.path.as_str().contains('*'), rules }
        };
        Self {
            paths: config.paths.clone(),
            has_trailing_slashes: config.routes.iter().any(|route| route.path.as_str()[1..].ends_with('/')),
            routes: config.routes.iter().map(&mut compile).collect(),
            off_route: Rules::off_route(&config.defaults, namespace),
        }
    }

    pub fn route(&self, found: Match) -> &Route {
        &self.routes[found.index].definition
    }

    fn rules(&self, found: Option<Match>) -> &Rules {
        found.map_or(&self.off_route, |found| &self.routes[found.index].rules)
    }

    #[inline]
    pub fn find(&self, uri: &Uri) -> Option<Match> {
        self.resolve(uri.path(), uri.query()).ok()
    }

    /// Like [`Router::find`], with the reason when there is no route.
    pub fn explain(&self, uri: &Uri) -> Result<Match, Unmatched> {
        let path = uri.path();
        self.resolve(path, uri.query()).map_err(|unmatched| {
            let other = path.strip_suffix('/').map_or_else(|| format!("{path}/"), str::to_owned);
            match (unmatched, self.resolve(&other, uri.query())) {
                (Unmatched::NoRoute, Ok(found)) => Unmatched::TrailingSlash(found),
                _ => unmatched,
            }
        })
    }

    /// The route that an origin might take a request for, however it is spelt. A rate limit goes by this, or a
    /// client could step around it with `/products/%31`. Nothing may be cached by it.
    pub fn find_loosely(&self, uri: &Uri) -> Option<Match> {
        match self.explain(uri) {
            Ok(found) | Err(Unmatched::TrailingSlash(found) | Unmatched::Query(found)) => Some(found),
            Err(Unmatched::NoRoute | Unmatched::Ambiguous(_)) => {
                let path = path::normalized(uri.path());
                let spellings = [self.paths.ignoring_case(&path), self.paths.ignoring_case(&(path + "/"))];
                let routes =
                    spellings.into_iter().flatten().min_by_key(|routes| self.is_catch_all(routes))?;
                Some(self.nearest(routes, uri.query()))
            }
        }
    }

    #[inline]
    fn resolve(&self, path: &str, query: Option<&str>) -> Result<Match, Unmatched> {
        let (candidates, _) = self.paths.at(path).ok_or(Unmatched::NoRoute)?;
        let doubt = match path::check(path, candidates, &self.paths) {
            Err(why) => Unmatched::Ambiguous(why),
            Ok(()) => match self.near_miss(path, candidates) {
                Some(near) => Unmatched::TrailingSlash(self.nearest(near, query)),
                None => return self.choose(candidates, query),
            },
        };
        // On a SQL route seawall is the origin, so its own reading is the only one.
        let is_sql = |found: &Match| self.route(*found).sql.is_some();
        self.choose(candidates, query).ok().filter(is_sql).ok_or(doubt)
    }

    /// Many origins take `/products/mine/` for `/products/mine`, so a catch-all must not get it in that route's place.
    #[inline]
    fn near_miss(&self, path: &str, candidates: &[usize]) -> Option<&[usize]> {
        if !self.is_catch_all(candidates) || !(self.has_trailing_slashes || path.ends_with('/')) {
            return None;
        }
        path::with_other_ending(path, &self.paths).filter(|near| !self.is_catch_all(near))
    }

    #[inline]
    fn is_catch_all(&self, candidates: &[usize]) -> bool {
        candidates.first().is_some_and(|&index| self.routes[index].is_catch_all)
    }

    /// Among routes with one path, the one that takes this query, or else the first.
    fn nearest(&self, candidates: &[usize], query: Option<&str>) -> Match {
        self.choose(candidates, query).unwrap_or(Match { index: candidates[0] })
    }

    #[inline]
    fn choose(&self, candidates: &[usize], query: Option<&str>) -> Result<Match, Unmatched> {
        let mut unmatched = Unmatched::NoRoute;
        'candidates: for &index in candidates {
            for (name, allowed) in &self.routes[index].definition.query {
                unmatched = Unmatched::Query(Match { index });
                let fits = match query::find(query, name) {
                    Found::Absent => allowed.is_empty() || allowed.iter().any(String::is_empty),
                    Found::One(raw) => {
                        query::decode_form(raw).is_some_and(|value| allowed.iter().any(|a| *a == value))
                    }
                    // The origin may act on a value that belongs to this route, so no later one can have it either.
                    Found::Unclear => break 'candidates,
                };
                if !fits {
                    continue 'candidates;
                }
            }
            return Ok(Match { index });
        }
        Err(unmatched)
    }
}
