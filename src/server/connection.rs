//! One client connection, from its handshake to its close.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::screen::Refusal;
use super::service::Service;
use super::socket::Socket;
use super::tls::{Certificate, acceptor};
use super::watch::{Activity, Order};
use super::{Client, Error, Handler, Options};
use crate::net::Stream;

/// What one connection may buffer in each direction while a body streams.
const STREAM_BUFFER: usize = 128 << 10;
const MAX_STREAMS: u32 = 256;

pub struct Protocols {
    pub tls: Certificate,
    http1: http1::Builder,
    http2: http2::Builder<TokioExecutor>,
    max_url_bytes: usize,
    handshake_timeout: Duration,
}

impl Protocols {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let mut http1 = http1::Builder::new();
        http1
            .header_read_timeout(None)
            .max_header_size(options.max_header_bytes)
            .max_buf_size(options.max_header_bytes.max(STREAM_BUFFER));
        let mut http2 = http2::Builder::new(TokioExecutor::new());
        http2
            .max_header_list_size(options.max_header_bytes.try_into().unwrap_or(u32::MAX))
            .max_concurrent_streams(MAX_STREAMS)
            .max_send_buf_size(STREAM_BUFFER);
        let tls = options.tls.as_ref().map(acceptor).transpose()?;
        Ok(Self {
            tls: Arc::new(ArcSwapOption::from_pointee(tls)),
            http1,
            http2,
            max_url_bytes: options.max_url_bytes,
            handshake_timeout: options.header_timeout,
        })
    }

    pub async fn serve(
        self: Arc<Self>,
        stream: impl Stream,
        peer: Option<IpAddr>,
        handler: impl Handler,
        activity: Arc<Activity>,
    ) {
        let tls = self.tls.load_full();
        let client = Arc::new(Client { peer, tls: tls.is_some() });
        let service =
            Service { handler, client, activity: activity.clone(), max_url_bytes: self.max_url_bytes };
        let Some(tls) = tls else { return self.speak(stream, service).await };
        // Boxed, so that a plain connection's task has no room set aside for TLS.
        Box::pin(async {
            let handshake = tokio::time::timeout(self.handshake_timeout, tls.accept(stream));
            match unless_ordered(&activity, handshake).await {
                Some(Ok(Ok(stream))) => self.speak(Box::new(stream), service).await,
                Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
                Some(Err(_)) | None => {}
            }
        })
        .await;
    }

    async fn speak(&self, stream: impl Stream, service: Service<impl Handler>) {
        let activity = service.activity.clone();
        let mut socket = Socket::new(stream, activity.clone());
        let Some(Ok(is_http2)) = unless_ordered(&activity, socket.is_http2()).await else { return };
        if is_http2 {
            let mut connection = Box::pin(self.http2.serve_connection(TokioIo::new(socket), service));
            drive(&activity, connection.as_mut(), |connection| connection.graceful_shutdown()).await;
            return;
        }
        let mut connection = self.http1.serve_connection(TokioIo::new(socket), service).with_upgrades();
        let outcome =
            drive(&activity, Pin::new(&mut connection), |connection| connection.graceful_shutdown()).await;
        // An upgrade has taken the socket if there is none.
        let Some(socket) = connection.into_parts().map(|parts| parts.io.into_inner()) else { return };
        match outcome {
            Some(Ok(())) => socket.close(b"", false).await,
            Some(Err(error)) if error.is_parse() => socket.close(b"", true).await,
            None if activity.order() == Order::HeadTooSlow && activity.in_head.load(Relaxed) => {
                socket.close(&Refusal::SlowHeaders.to_wire(), true).await;
            }
            Some(Err(_)) | None => {}
        }
    }
}

/// Runs a connection to its end, or to an order to drop it.
async fn drive<C: Future>(
    activity: &Activity,
    mut connection: Pin<&mut C>,
    finish: fn(Pin<&mut C>),
) -> Option<C::Output> {
    let mut is_finishing = false;
    // `unless_ordered` has registered the task's waker. It needs registering again only once an order has used it.
    poll_fn(|cx| {
        // An answer that is ready must already say that the connection will close.
        if activity.order() == Order::Finish
            && activity.is_owed()
            && !std::mem::replace(&mut is_finishing, true)
        {
            finish(connection.as_mut());
        }
        // A request that has already arrived is read first, so that finishing answers it.
        if let Poll::Ready(outcome) = connection.as_mut().poll(cx) {
            return Poll::Ready(Some(outcome));
        }
        if activity.order() == Order::Continue {
            return Poll::Pending;
        }
        activity.waker.register(cx.waker());
        if activity.order() != Order::Finish {
            return Poll::Ready(None);
        }
        if !std::mem::replace(&mut is_finishing, true) {
            finish(connection.as_mut());
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

/// Runs a step that comes before any request, and so has nothing to finish.
async fn unless_ordered<T>(activity: &Activity, step: impl Future<Output = T>) -> Option<T> {
    let mut step = pin!(step);
    poll_fn(|cx| {
        activity.waker.register(cx.waker());
        match step.as_mut().poll(cx) {
            Poll::Pending if activity.order() != Order::Continue => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}
