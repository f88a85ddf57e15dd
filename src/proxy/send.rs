//! Making a fill's request, and putting it to the origin or to the route's statement.

use std::sync::Arc;

use http::header::ALLOW;
use http::{HeaderValue, Method, Request, Response, StatusCode};

use super::pass::no_origin;
use super::{Proxy, Visit};
use crate::cache::Entry;
use crate::http::encoding::Accepted;
use crate::http::{Body, conditional, forward, problem};
use crate::origin::{self, Class, Permit};

impl Proxy {
    /// The request that can answer every client with this key. Also says whether it asks to revalidate.
    pub(super) fn fill_request(
        &self,
        visit: &Visit,
        validating: Option<&Arc<Entry>>,
    ) -> (Request<Body>, bool) {
        let mut request = visit.request.clone();
        request.method = Method::GET;
        // In shadow mode the response is the client's own, so the origin must see what the client sent.
        if let Some(found) = visit.route.filter(|_| self.core.shadow.is_none()) {
            self.router.prepare_fill(found, &mut request);
        }
        let headers = &mut request.headers;
        Accepted::of(headers).ask(headers);
        conditional::strip(headers);
        let conditional =
            validating.is_some_and(|stale| conditional::revalidate(headers, &stale.response.headers()));
        (Request::from_parts(request, Body::Empty), conditional)
    }

    /// Sends a fill. Hold the permit until the body has been read.
    pub(super) async fn send(
        &self,
        visit: &Visit,
        mut request: Request<Body>,
        class: Class,
    ) -> Result<(Response<Body>, Option<Permit>), origin::Error> {
        if let Some(result) = self.run_statement(visit, class).await {
            return result;
        }
        let Some(origin) = &self.origin else { return Ok((no_origin(), None)) };
        forward::request(request.headers_mut(), visit.request.version, visit.client.peer, visit.client.tls);
        let (response, permit) =
            origin.fetch(request, class, self.route(visit).map(|(_, state)| &state.lane)).await?;
        Ok((response, Some(permit)))
    }

    /// What a SQL route answers in place of the origin. `None` on any other route.
    pub(super) async fn run_statement(
        &self,
        visit: &Visit,
        class: Class,
    ) -> Option<Result<(Response<Body>, Option<Permit>), origin::Error>> {
        let (found, (route, state)) = visit.route.zip(self.route(visit))?;
        let (statement, sql) = route.sql.as_ref().zip(self.core.sql.as_ref())?;
        if !matches!(visit.request.method, Method::GET | Method::HEAD) {
            let mut response = problem::response(StatusCode::METHOD_NOT_ALLOWED, "This route only reads.");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return Some(Ok((response, None)));
        }
        let admitted = async {
            let mut permit = self.core.admission.admit(class, Some(&state.lane), visit.target()).await?;
            let response = sql.answer(&self.router, found, statement, &visit.request).await;
            if origin::is_failure(response.status()) {
                permit.failed()
            } else {
                permit.succeeded()
            }
            Ok((response, Some(permit)))
        };
        Some(Box::pin(admitted).await)
    }
}
