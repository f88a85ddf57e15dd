//! Calling the handler for hyper, with no allocation.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response};
use http_body::{Body as HttpBody, Frame, SizeHint};
use hyper::body::Incoming;
use pin_project_lite::pin_project;

use super::screen::{self, Refusal};
use super::watch::{Activity, Debt, Order};
use super::{Client, Handler};
use crate::http::{Body, BoxError};

pub struct Service<H> {
    pub handler: H,
    pub client: Arc<Client>,
    pub activity: Arc<Activity>,
    pub max_url_bytes: usize,
}

impl<H: Handler> hyper::service::Service<Request<Incoming>> for Service<H> {
    type Response = Response<Outgoing>;
    type Error = !;
    type Future = Reply<H::Reply>;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let verdict = if self.activity.is_surplus {
            self.activity.give(Order::Finish);
            Err(Refusal::TooManyConnections)
        } else {
            screen::request(&mut request, self.max_url_bytes, self.activity.ambiguous.load(Relaxed))
        };
        let is_head = request.method() == Method::HEAD;
        let response = self.handler.handle(request, &self.client, verdict.err());
        Reply { response, is_head, debt: Some(Debt::new(self.activity.clone())) }
    }
}

pin_project! {
    pub struct Reply<F> {
        #[pin]
        response: F,
        is_head: bool,
        debt: Option<Debt>,
    }
}

impl<F: Future<Output = Response<Body>>> Future for Reply<F> {
    type Output = Result<Response<Outgoing>, !>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = ready!(owing(this.debt, this.response.poll(cx)));
        if *this.is_head {
            drop_body(&mut response);
        }
        Poll::Ready(Ok(response.map(|body| Outgoing { body, debt: this.debt.take() })))
    }
}

/// RFC 9110 §9.3.2. hyper does this for HTTP/1 only.
fn drop_body(response: &mut Response<Body>) {
    if let Some(length @ 1..) = std::mem::take(response.body_mut()).size_hint().exact() {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
}

/// A response's body. A silent event stream is our wait; a frame that the client has not taken is the client's.
pub struct Outgoing {
    body: Body,
    debt: Option<Debt>,
}

impl HttpBody for Outgoing {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        owing(&mut this.debt, Pin::new(&mut this.body).poll_frame(cx))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[inline]
fn owing<T>(debt: &mut Option<Debt>, poll: Poll<T>) -> Poll<T> {
    if let Some(debt) = debt {
        debt.set(poll.is_pending());
    }
    poll
}
