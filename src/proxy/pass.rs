//! Sending requests to the origin, and what follows a write.

use http::header::HOST;
use http::{Request, Response, StatusCode};

use super::{Proxy, Reason, Reply, Visit};
use crate::clock::Moment;
use crate::http::{Body, etag, forward, invalidation, problem};
use crate::origin::{self, Class};

impl Proxy {
    /// Passes a request through as it is. It takes the visit's headers with it.
    pub(super) async fn pass(&self, visit: &mut Visit, body: Body, reason: Reason) -> Reply {
        match self.charge_miss(visit).await {
            Some(refusal) => refusal,
            None => self.pass_uncharged(visit, body, reason).await,
        }
    }

    pub(super) async fn pass_uncharged(&self, visit: &mut Visit, body: Body, reason: Reason) -> Reply {
        match self.forward(visit, body).await {
            Ok(response) => Reply::new(response, reason),
            Err(error) => Reply::failure(&error),
        }
    }

    pub(super) async fn forward(
        &self,
        visit: &mut Visit,
        body: Body,
    ) -> Result<Response<Body>, origin::Error> {
        if let Some(result) = self.run_statement(visit, Class::Pass).await {
            return result.map(|(answer, _)| answer);
        }
        let Some(origin) = &self.origin else { return Ok(no_origin()) };
        let is_write = !visit.request.method.is_safe();
        let host = visit.request.headers.get(HOST).filter(|_| is_write).cloned();
        let mut request = Request::new(body);
        *request.method_mut() = visit.request.method.clone();
        *request.uri_mut() = visit.request.uri.clone();
        *request.headers_mut() = std::mem::take(&mut visit.request.headers);
        *request.extensions_mut() = std::mem::take(&mut visit.request.extensions);
        // The traffic figures tell clients apart by this, after the response.
        if let Some(clients) = request.headers().get(&forward::X_FORWARDED_FOR) {
            visit.request.headers.insert(&forward::X_FORWARDED_FOR, clients.clone());
        }
        etag::restore_conditions(&visit.request.method, request.headers_mut());
        forward::request(request.headers_mut(), visit.request.version, visit.client.peer, visit.client.tls);

        // A write has its own handler, whose errors say nothing about the route's reads, nor theirs about it.
        let lane = self.route(visit).filter(|_| !is_write).map(|(_, state)| &state.lane);
        let result = origin.pass(request, lane).await;
        // Even a write that failed or timed out may have been committed.
        if is_write && !result.as_ref().is_err_and(|error| error.retry_after().is_some()) {
            let host = host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or_default();
            self.after_write(visit, host, result.as_ref().ok()).await;
        }
        result
    }

    /// Holds a write's response until reads through this instance will see it.
    async fn after_write(&self, visit: &Visit, host: &str, response: Option<&Response<Body>>) {
        let (written, request) = (Moment::now(), &visit.request);
        let targets = response.map(|response| {
            invalidation::targets(
                &request.method,
                host,
                visit.target(),
                response.status(),
                response.headers(),
            )
        });
        let uris = targets.iter().flatten().filter_map(|target| target.parse().ok());
        let tags: Vec<_> = uris.map(|uri| self.url_tag(self.router.find(&uri), &uri)).collect();
        self.core.tokens.invalidate(&tags);
        let Some(feed) = self.core.feed.as_ref().filter(|_| !self.routes.is_empty()) else { return };
        if self.core.fleet.is_some() {
            feed.barriers.purge_in_passing(&tags);
        }
        feed.barriers.wait(written).await;
        // If the barrier has not passed, this distrusts every older entry until one does. If it has, it still
        // distrusts those that the feed does not cover.
        feed.barriers.progress.own_write.advance(written);
    }
}

pub fn no_origin() -> Response<Body> {
    problem::response(StatusCode::NOT_FOUND, "No route answers this request.")
}
