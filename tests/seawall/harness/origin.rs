use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use seawall::demo::free_port;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, PgPool};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::{Database, until};

/// A request that reached the origin.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    /// Empty if there is no such header.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

type Handler = Arc<dyn Fn(Seen) -> BoxFuture<'static, Response> + Send + Sync>;

#[derive(Default)]
struct State {
    seen: Vec<Seen>,
    in_flight: usize,
    most_in_flight: usize,
    holding: usize,
    delay: Duration,
    failing: Option<u16>,
}

/// An HTTP server that records what reaches it, and can be made slow, stuck or broken.
pub struct Origin {
    port: u16,
    state: Arc<Mutex<State>>,
    held: watch::Sender<bool>,
    stop: tokio_util::sync::CancellationToken,
}

pub fn respond(status: u16, headers: &[(&str, &str)], body: impl Into<axum::body::Body>) -> Response {
    let response = Response::builder().status(status);
    headers
        .iter()
        .fold(response, |response, (name, value)| response.header(*name, *value))
        .body(body.into())
        .unwrap()
}

impl Origin {
    pub async fn start<F>(handler: impl Fn(Seen) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |seen| handler(seen).boxed());
        let origin = Self {
            port: free_port().unwrap(),
            state: Arc::default(),
            held: watch::Sender::new(false),
            stop: Default::default(),
        };
        let (state, held) = (origin.state.clone(), origin.held.subscribe());
        let app = axum::Router::new()
            .fallback(move |request| serve(request, handler.clone(), state.clone(), held.clone()));
        let listener = TcpListener::bind(("127.0.0.1", origin.port))
            .await
            .unwrap()
            .tap_io(|io| drop(io.set_nodelay(true)));
        let stopped = origin.stop.clone().cancelled_owned();
        tokio::spawn(async { axum::serve(listener, app).with_graceful_shutdown(stopped).await });
        origin
    }

    /// Answers `/name/a/b?c=d` with the text that the query called `name` gives for `$1 = a`, `$2 = b`, `$3 = d`, or
    /// with 404. A request with a body runs the statement called `METHOD name`, with the body as its last parameter.
    /// `GET` and `PUT /items/{id}` read and write an item's name.
    pub async fn sql(db: &Database, queries: &[(&str, &str)]) -> Self {
        let items = [
            ("items", "select name from items where id = $1::int"),
            ("PUT items", "update items set name = $2 where id = $1::int returning name"),
        ];
        let queries: HashMap<_, _> =
            items.iter().chain(queries).map(|(name, sql)| (name.to_string(), sql.to_string())).collect();
        let pool = PgPoolOptions::new().max_connections(8).acquire_timeout(Duration::from_secs(20));
        let (pool, queries) = (pool.connect_lazy(&db.url()).unwrap(), Arc::new(queries));
        Self::start(move |seen| answer_from_sql(seen, pool.clone(), queries.clone())).await
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().seen.clone()
    }

    /// How many GETs have come for this path and query.
    pub fn fetches(&self, target: &str) -> usize {
        self.state
            .lock()
            .seen
            .iter()
            .filter(|seen| seen.method == Method::GET && seen.target == target)
            .count()
    }

    pub fn total(&self) -> usize {
        self.state.lock().seen.len()
    }

    /// The most GETs that were ever under way at once.
    pub fn most_at_once(&self) -> usize {
        self.state.lock().most_in_flight
    }

    /// Makes each GET wait this long after it has read its data.
    pub fn delay(&self, delay: Duration) {
        self.state.lock().delay = delay;
    }

    /// Makes each GET wait, after it has read its data, until [`Origin::release`].
    pub fn hold(&self) {
        self.held.send_replace(true);
    }

    pub async fn until_holding(&self, count: usize) {
        until("the origin holds the requests", async || self.state.lock().holding >= count).await;
    }

    pub fn release(&self) {
        self.held.send_replace(false);
    }

    /// Answers everything with this status, or properly again.
    pub fn fail_with(&self, status: Option<u16>) {
        self.state.lock().failing = status;
    }

    /// Stops listening, and closes idle connections.
    pub async fn stop(&self) {
        self.stop.cancel();
        until("the origin is gone", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await.is_err()
        })
        .await;
    }
}

/// Keeps a count right even if the request is dropped because seawall hung up.
struct Counted(Arc<Mutex<State>>, fn(&mut State) -> &mut usize);

impl Counted {
    fn new(state: &Arc<Mutex<State>>, count: fn(&mut State) -> &mut usize) -> Self {
        let locked = &mut *state.lock();
        *count(locked) += 1;
        locked.most_in_flight = locked.most_in_flight.max(locked.in_flight);
        Self(state.clone(), count)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        *self.1(&mut self.0.lock()) -= 1;
    }
}

async fn serve(
    request: Request,
    handler: Handler,
    state: Arc<Mutex<State>>,
    mut held: watch::Receiver<bool>,
) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let seen = Seen { method: head.method, target: head.uri.to_string(), headers: head.headers, body };
    state.lock().seen.push(seen.clone());
    if let Some(status) = state.lock().failing {
        return respond(status, &[], "failing");
    }
    if seen.method != Method::GET {
        return handler(seen).await;
    }
    let _in_flight = Counted::new(&state, |state| &mut state.in_flight);
    let response = handler(seen).await;
    let delay = state.lock().delay;
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let _holding = Counted::new(&state, |state| &mut state.holding);
    let _ = held.wait_for(|held| !held).await;
    response
}

async fn answer_from_sql(seen: Seen, pool: PgPool, queries: Arc<HashMap<String, String>>) -> Response {
    let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
    let mut segments = path.split('/').skip(1);
    let name = segments.next().unwrap();
    let name = if seen.method == Method::GET { name.to_owned() } else { format!("{} {name}", seen.method) };
    let Some(sql) = queries.get(&name) else { return respond(404, &[], "no such query") };
    let values = segments.chain(query.split('&').filter_map(|pair| Some(pair.split_once('=')?.1)));
    let values = values.map(|value| percent_decode_str(value).decode_utf8_lossy().into_owned());
    let values =
        values.chain((!seen.body.is_empty()).then(|| String::from_utf8_lossy(&seen.body).into_owned()));
    let query = values
        .fold(sqlx::query_scalar::<_, Option<String>>(AssertSqlSafe(sql.as_str())), |query, value| {
            query.bind(value)
        });
    match query.fetch_optional(&pool).await {
        Ok(Some(Some(text))) => respond(200, &[], text),
        Ok(_) => respond(404, &[], "missing"),
        Err(error) => respond(500, &[], error.to_string()),
    }
}
