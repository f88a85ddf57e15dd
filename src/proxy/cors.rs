//! Letting pages on other sites read seawall's own errors, as far as the origin has been seen to let them read its answers.

use std::hash::BuildHasher;

use http::header::{
    ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, HOST, ORIGIN,
};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::{Proxy, Reply, Visit};
use crate::http::cors::{self, Permission};
use crate::http::{Body, stored};
use crate::origin;

const REMEMBERED: u64 = 10_000;
const ANY_PAGE: HeaderValue = HeaderValue::from_static("*");

type Hasher = foldhash::fast::RandomState;

/// What the origin has allowed.
pub struct Allowed {
    /// By a part of a site and a page's origin. `None` where the origin answered and allowed nothing.
    permissions: Cache<u64, Option<Permission>, Hasher>,
    /// By a route or path, and all that the preflight asked.
    preflights: Cache<u64, (StatusCode, HeaderMap), Hasher>,
    hasher: Hasher,
}

/// What is needed of a request once its headers have gone to the origin.
pub struct CrossOrigin {
    page: Option<HeaderValue>,
    /// Hashes of the request's route, and of its whole site.
    scopes: [u64; 2],
    preflight: Option<u64>,
}

fn table<V: Clone + Send + Sync + 'static>() -> Cache<u64, V, Hasher> {
    let table = Cache::builder().max_capacity(REMEMBERED).eviction_policy(EvictionPolicy::lru());
    table.build_with_hasher(Hasher::default())
}

impl Default for Allowed {
    fn default() -> Self {
        Self { permissions: table(), preflights: table(), hasher: Hasher::default() }
    }
}

impl Allowed {
    /// Gives one of seawall's own errors the origin's CORS headers, and learns them from any other reply.
    pub fn settle(&self, request: &CrossOrigin, reply: &mut Reply) {
        if !reply.is_own_error {
            return self.learn(request, &reply.response);
        }
        // A browser reports a failed preflight as a network error. If this one passes, it can read why its request fails.
        if let Some((status, headers)) = request.preflight.and_then(|key| self.preflights.get(&key)) {
            let mut response = Response::new(Body::Empty);
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            *reply = Reply::new(response, reply.reason);
        } else {
            self.grant(request, &mut reply.response);
        }
    }

    /// Goes by what the origin last allowed on the request's route, or else anywhere on its site.
    pub fn grant(&self, request: &CrossOrigin, error: &mut Response<Body>) {
        let Some(page) = &request.page else { return };
        let known = |scope| {
            [page, &ANY_PAGE].into_iter().find_map(|page| self.permissions.get(&self.key(scope, page)))
        };
        if let Some(Some(permission)) = request.scopes.into_iter().find_map(known) {
            permission.grant(error.headers_mut());
        }
    }

    fn learn(&self, request: &CrossOrigin, response: &Response<Body>) {
        let (status, [route, site]) = (response.status(), request.scopes);
        if let Some(key) = request.preflight.filter(|_| !origin::says_nothing(status)) {
            let mut headers = stored::detached(&cors::headers(response.headers()));
            headers.insert(ACCESS_CONTROL_MAX_AGE, 0.into());
            self.preflights.insert(key, (status, headers));
        }
        let permission = Permission::of(response.headers());
        if let Some(permission) = &permission {
            for scope in request.scopes {
                self.set(scope, &permission.origin, Some(permission));
            }
        }
        let Some(page) = &request.page else { return };
        match permission.filter(|permission| permission.covers(page)) {
            Some(permission) => _ = self.set(route, page, Some(&permission)),
            // An error may come from a part of the origin that knows nothing of CORS.
            None if !status.is_success() => {}
            None => {
                for page in [page, &ANY_PAGE] {
                    if self.set(route, page, None).is_some() {
                        self.permissions.invalidate(&self.key(site, page));
                    }
                }
            }
        }
    }

    /// Returns the permission that it replaced.
    fn set(&self, scope: u64, page: &HeaderValue, permission: Option<&Permission>) -> Option<Permission> {
        let key = self.key(scope, page);
        let known = self.permissions.get(&key);
        if known.as_ref().map(Option::as_ref) != Some(permission) {
            self.permissions.insert(key, permission.map(Permission::detached));
        }
        known.flatten()
    }

    fn key(&self, scope: u64, page: &HeaderValue) -> u64 {
        self.hasher.hash_one((scope, page))
    }
}

impl Proxy {
    pub(super) fn cross_origin(&self, visit: &Visit) -> CrossOrigin {
        let (request, hasher) = (&visit.request, &self.core.traffic.allowed.hasher);
        let (headers, path) = (&request.headers, request.uri.path());
        let (host, page) = (headers.get(HOST), headers.get(ORIGIN));
        // Off a route, the first segment stands for one.
        let route = self.route(visit).map_or(path.split('/').nth(1), |(route, _)| Some(route.path.as_str()));
        let preflight = cors::is_preflight(request).then(|| {
            let asked =
                [ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_REQUEST_HEADERS].map(|name| headers.get(name));
            // The paths of one route are one resource to CORS, unless the route takes any path.
            let pattern = self.route(visit).and(route).filter(|pattern| !pattern.contains("{*"));
            hasher.hash_one((host, pattern.unwrap_or(path), page, asked))
        });
        CrossOrigin {
            page: page.cloned(),
            scopes: [hasher.hash_one((host, route)), hasher.hash_one(host)],
            preflight,
        }
    }
}
