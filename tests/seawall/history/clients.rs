//! The clients. Each loops for ever, and tells the judge what it saw.

use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::judge::{Read, Response};
use super::world::{INSTANCES, ROWS, World};

const PAUSE: Duration = Duration::from_millis(20);

/// A client's connections, one to each instance.
struct Http<'a> {
    world: &'a World,
    open: [Option<SendRequest<Empty<Bytes>>>; INSTANCES],
}

impl<'a> Http<'a> {
    fn new(world: &'a World) -> Self {
        Self { world, open: Default::default() }
    }

    /// `None` if the connection failed.
    async fn send(
        &mut self,
        instance: usize,
        method: &str,
        path: &str,
        who: Option<(&str, &str)>,
    ) -> Option<Response> {
        let mut sender = match self.open[instance].take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let stream =
                    tokio::net::TcpStream::connect(("127.0.0.1", self.world.ports[instance])).await.ok()?;
                let (sender, connection) =
                    http1::handshake(hyper_util::rt::TokioIo::new(stream)).await.ok()?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = Request::builder().method(method).uri(path).header("host", "api.test");
        let request = who.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        sender.ready().await.ok()?;
        let (head, body) = sender.send_request(request.body(Empty::new()).unwrap()).await.ok()?.into_parts();
        let body = String::from_utf8(body.collect().await.ok()?.to_bytes().into()).unwrap();
        self.open[instance] = Some(sender);
        let reason = head.headers["cache-status"].to_str().unwrap().rsplit('=').next().unwrap().into();
        Some(Response { status: head.status.as_u16(), reason, body })
    }

    async fn read(&mut self, instance: usize, row: usize, strict: bool, who: Option<(&str, &str)>) {
        let read = Read { instance, row, strict, who: who.map_or("", |(_, value)| value).into() };
        let floor = self.world.judge.floor(&read);
        let response = self
            .send(instance, "GET", &format!("/{}/{row}", if strict { "strict" } else { "items" }), who)
            .await;
        self.world.judge.read(&read, &floor, response);
    }
}

/// The application's own connection to Postgres.
struct Sql<'a> {
    world: &'a World,
    /// With when it was last known to work. A crash since then shows only when it is next used.
    open: Option<(PgConnection, Instant)>,
}

impl Sql<'_> {
    /// Says whether the statement is known to have been committed.
    async fn write(&mut self, statement: String, may_be_asynchronous: bool) -> bool {
        // A crash may lose asynchronous commits, which the judge would take for staleness, so it waits for them.
        let asynchronous = self.world.lossy_writes.try_read().ok().filter(|_| may_be_asynchronous);
        let began = self.open.as_ref().map_or(Instant::now(), |(_, worked)| *worked);
        let attempt = async {
            let mut connection = match self.open.take() {
                Some((connection, _)) => connection,
                None => PgConnection::connect(&self.world.database).await?,
            };
            let statement = format!("set synchronous_commit = {}; {statement}", asynchronous.is_none());
            sqlx::raw_sql(AssertSqlSafe(statement))
                .execute(&mut connection)
                .await
                .map(|_| (connection, Instant::now()))
        };
        self.open = attempt.await.inspect_err(|error| self.world.judge.statement_failed(began, error)).ok();
        self.open.is_some()
    }
}

/// Half of all traffic is for a few rows, so that reads and writes collide.
fn row(random: &mut Rng) -> usize {
    if random.bool() { random.usize(1..=8) } else { random.usize(1..=ROWS) }
}

pub async fn reader(world: &World, mut random: Rng) {
    let mut http = Http::new(world);
    loop {
        let (instance, row) = (world.an_instance(&mut random), row(&mut random));
        match random.u32(..1_000) {
            0..2 => {
                http.read(instance, row, false, Some(("cookie", &format!("session={}", random.u8(..))))).await
            }
            2..50 => {
                http.read(instance, row % 8 + 1, false, Some(("x-tenant", ["a", "b"][random.usize(..2)])))
                    .await
            }
            50..65 => http.read(instance, row, true, None).await,
            65..70 => {
                let (began, missing) = (Instant::now(), format!("/items/-{}", random.u32(1..500)));
                world.judge.answered(instance, began, http.send(instance, "GET", &missing, None).await);
            }
            // Seldom read, so that a changed row is often still to be refilled when Redis goes back in time.
            70..150 => http.read(instance, random.usize(1..=ROWS), false, Some(("x-tenant", "c"))).await,
            _ => http.read(instance, row, false, None).await,
        }
        if http.open[instance].is_none() {
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// Each row has one writer, so its versions are committed in order.
pub async fn writer(world: &World, number: u64, writers: u64, mut random: Rng) {
    let (mut http, mut sql) = (Http::new(world), Sql { world, open: None });
    for version in 1..u64::MAX {
        tokio::time::sleep(PAUSE * 2).await;
        let row =
            std::iter::repeat_with(|| row(&mut random)).find(|row| *row as u64 % writers == number).unwrap();
        let instance = world.an_instance(&mut random);
        if random.bool() {
            let (began, path) = (Instant::now(), format!("/set/{row}/{version}"));
            if world.judge.answered(instance, began, http.send(instance, "PUT", &path, None).await).is_some()
            {
                world.judge.written(row, version, Some(instance));
                world.judge.count("own writes");
                http.read(instance, row, false, None).await;
            }
        } else if sql
            .write(
                format!("update items set version = greatest(version, {version}) where id = {row}"),
                random.bool(),
            )
            .await
        {
            world.judge.written(row, version, None);
            world.judge.count("SQL writes");
            http.read(instance, row, true, None).await;
        }
    }
}

/// Asks for each new row the moment that its INSERT returns, and then deletes it.
pub async fn inserter(world: &World, mut random: Rng) {
    let (mut http, mut sql) = (Http::new(world), Sql { world, open: None });
    for id in ROWS + 1..usize::MAX {
        tokio::time::sleep(PAUSE).await;
        if sql.write(format!("insert into items values ({id}, 0, 0)"), random.bool()).await {
            let (instance, began) = (world.an_instance(&mut random), Instant::now());
            world.judge.new_row(
                instance,
                began,
                http.send(instance, "GET", &format!("/items/{id}"), None).await,
            );
            sql.write(format!("delete from items where id = {id}"), false).await;
        }
    }
}
