//! Making a fill's request, and putting it to the origin or to the route's statement.

use std::time::SystemTime;

use http::header::ALLOW;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};

use super::fetch::Fill;
use super::pass::no_origin;
use super::sharing::Sender;
use super::{Proxy, Visit};
use crate::cache::Entry;
use crate::http::encoding::Accepted;
use crate::http::{Body, conditional, forward, problem, stored};
use crate::origin::{self, Class, Permit};

/// The origin's answer to a fill.
pub struct Exchange {
    pub head: http::response::Parts,
    pub body: Body,
    /// Hold it until the body has been read.
    pub permit: Option<Permit>,
    pub sent: SystemTime,
    pub sender: Sender,
}

impl Proxy {
    /// Sends the request that can answer every client with this key. A 304 comes back as the `validating` entry.
    pub(super) async fn exchange(
        &self,
        visit: &Visit,
        fill: &Fill,
        validating: Option<&Entry>,
    ) -> Result<Exchange, origin::Error> {
        self.exchange_as(self.sender(visit, fill), visit, fill.class, validating).await
    }

    pub(super) async fn exchange_as(
        &self,
        sender: Sender,
        visit: &Visit,
        class: Class,
        validating: Option<&Entry>,
    ) -> Result<Exchange, origin::Error> {
        let mut request = self.fill_request(visit, &sender);
        let validating = validating
            .filter(|stale| conditional::revalidate(request.headers_mut(), &stale.response.headers()));
        let sent = SystemTime::now();
        let (response, permit) = self.send(visit, request, class).await?;
        let (mut head, mut body) = response.into_parts();
        if let Some(stale) = validating.filter(|_| head.status == StatusCode::NOT_MODIFIED) {
            head.headers = stored::freshen(&stale.response.headers(), &head.headers);
            (head.status, body) = (stale.response.status(), stale.response.body().into());
        }
        Ok(Exchange { head, body, permit, sent, sender })
    }

    fn fill_request(&self, visit: &Visit, sender: &Sender) -> Request<Body> {
        // In shadow mode the response is the client's own, so the origin must see what the client sent.
        let mut request =
            if self.core.shadow.is_some() { visit.request.clone() } else { self.as_keyed(visit).request };
        request.method = Method::GET;
        let headers = &mut request.headers;
        Accepted::of(headers).ask(headers);
        conditional::strip(headers);
        let (version, peer) = match (sender, visit.route) {
            (Sender::Nobody { shown }, Some(found)) => {
                (Version::HTTP_11, self.router.anonymize(found, headers, visit.client.peer, shown))
            }
            _ => (request.version, visit.client.peer),
        };
        forward::request(headers, version, peer, visit.client.tls);
        Request::from_parts(request, Body::Empty)
    }

    async fn send(
        &self,
        visit: &Visit,
        request: Request<Body>,
        class: Class,
    ) -> Result<(Response<Body>, Option<Permit>), origin::Error> {
        if let Some(result) = self.run_statement(visit, class).await {
            return result;
        }
        let Some(origin) = &self.origin else { return Ok((no_origin(), None)) };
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
                permit.failed(response.status() == StatusCode::SERVICE_UNAVAILABLE)
            } else {
                permit.succeeded()
            }
            Ok((response, Some(permit)))
        };
        Some(Box::pin(admitted).await)
    }
}
