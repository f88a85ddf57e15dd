//! One unbroken run of the feed: from taking the slot until anything goes wrong.

use std::collections::BTreeMap;

use sqlx::PgConnection;
use tokio::sync::mpsc;

use super::pause::ready_publication;
use super::pipeline::Pipeline;
use super::schema_changes::Depth;
use super::slot::Stream;
use super::survey::Survey;
use super::{Ask, Batch, Feed, Plan, Scope, Want, reader};
use crate::cache::ShapeId;
use crate::postgres::{Catalog, Lsn, Problem, Server, bounded};

/// Where a session's batches go.
pub trait Sink: Sync {
    fn emit(&self, batch: Batch);
    /// How far Postgres may let the WAL go.
    fn acknowledged(&self) -> Lsn;
    /// The shapes to follow.
    fn wants(&self) -> BTreeMap<ShapeId, Want>;
}

/// Where an earlier session left off.
#[derive(Clone)]
pub struct Resume {
    pub plan: Plan,
    pub position: Lsn,
}

pub struct Session {
    stream: Stream,
    survey: Survey,
    history: u64,
    database: u64,
    sampler: PgConnection,
    watcher: PgConnection,
}

impl Session {
    /// `resume` comes with the running database that it was left off on. A copy of that database has the same
    /// history and may have the slot too, but it need not have had the same commits.
    pub async fn open(feed: &Feed, slot: &str, resume: Option<(u64, Resume)>) -> Result<Self, Problem> {
        let settings = feed.settings();
        let mut sql = settings.database.connect().await?;
        let server = Server::inspect(&mut sql).await?;
        server.streamable()?;
        // The catalog's statistics lag a migration, and a plan that scans it for each partition is quadratic.
        bounded(sqlx::raw_sql("set enable_seqscan = off").execute(&mut sql)).await?;
        let (history, catalog) = (server.history(), Catalog::new(server.version, &settings.name));
        let wants = feed.wants();
        ready_publication(&mut sql, settings, &catalog, wants.values().map(|want| &want.shape.table)).await?;
        let stamp = catalog.publication_stamp(&mut sql).await?;
        let resume = resume.filter(|(left_on, _)| *left_on == server.identity()).map(|(_, resume)| resume);
        let stream =
            Stream::open(settings, slot, &mut sql, &server, resume.as_ref().map(|resume| resume.position))
                .await?;
        // A crash ends every connection. The survey uses the first one again, so all belong to one history.
        let (sampler, watcher) = (settings.database.connect().await?, settings.database.connect().await?);
        let inherited = resume.filter(|_| stream.resumed).map_or_default(|resume| resume.plan);
        let stamp = stamp.filter(|_| !stream.resumed);
        let survey = Survey::new(sql, catalog, history, inherited, stamp);
        tracing::info!(slot, durable = stream.durable, resumed = stream.resumed, "following the WAL");
        feed.report(|state| (state.slot, state.durable_slot) = (Some(slot.into()), Some(stream.durable)));
        Ok(Self { stream, survey, history, database: server.identity(), sampler, watcher })
    }

    /// See [`Server::identity`].
    pub fn database(&self) -> u64 {
        self.database
    }

    pub fn walsender(&self) -> i32 {
        self.stream.walsender
    }

    /// What carries over from the session before, which is nothing unless the slot did.
    pub fn resumed(&self) -> Resume {
        Resume { plan: self.survey.inherited().clone(), position: self.stream.start }
    }

    /// Streams until something goes wrong, and says what.
    pub async fn run(mut self, feed: &Feed, sink: &impl Sink, asks: &mut mpsc::Receiver<Ask>) -> Problem {
        let pipeline = Pipeline::new(feed, sink, &self.stream, self.history, self.survey.glance_query());
        let (heartbeats, heartbeats_in) = mpsc::channel(4096);
        let (samples, samples_in) = mpsc::channel(4096);
        // The decoder needs its rules before the first row, and instances the plan before the first answer.
        let surveyed = tokio::select! {
            surveyed = pipeline.survey(&mut self.survey, Depth::First) => surveyed,
            Err(problem) = reader::hold(&mut self.stream.replication) => Err(problem),
        };
        if let Err(problem) = surveyed {
            return problem;
        }
        feed.report(|state| state.trouble = None);
        // An ask that finds its queue full is dropped, and its asker times out.
        let sort = async {
            while let Some(ask) = asks.recv().await {
                let _ = if ask.scope == Scope::Heartbeat { &heartbeats } else { &samples }.try_send(ask);
            }
            std::future::pending().await
        };
        let Err(problem) = tokio::select! {
            ended = pipeline.read(&mut self.stream) => ended,
            ended = pipeline.settle(&mut self.watcher) => ended,
            ended = pipeline.sample(&mut self.sampler, samples_in) => ended,
            ended = pipeline.heartbeat(&mut self.survey, heartbeats_in, &samples) => ended,
            ended = pipeline.glance_when_the_wal_moves() => ended,
            ended = pipeline.watch_for_failover(self.database) => ended,
            ended = sort => ended,
        };
        problem
    }
}
