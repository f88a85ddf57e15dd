//! Keeps the plan in step with the catalog: publishes tables, notices schema changes, and starts coverage.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;

use super::changes::Rule;
use super::harm::Harm;
use super::{Followed, Plan, Want};
use crate::cache::ShapeId;
use crate::clock::Moment;
use crate::postgres::{Catalog, CatalogCache, GlanceQuery, Problem, PublicationState, Table, bounded};

/// How often a table that could not be followed is tried again although its catalog rows are the same.
const RETRY: Duration = Duration::from_secs(2);

struct Tracked {
    followed: Followed,
    /// `None` if there is a problem.
    decoding: Option<Decoding>,
    /// What its coverage still waits for.
    horizon: Option<Horizon>,
}

#[derive(Clone, Copy, PartialEq)]
enum Horizon {
    Untaken,
    /// The end of every transaction up to this one.
    Transaction(i64),
    /// Their commits get no second delete, so a replica that seawall was not told of has until then to replay them.
    Time(Moment),
}

#[derive(PartialEq)]
struct Decoding {
    rule: Rule,
    leaves: Vec<u32>,
    membership: u64,
}

pub struct Survey {
    pub sql: PgConnection,
    cache: CatalogCache,
    wants: Arc<BTreeMap<ShapeId, Want>>,
    /// The catalog or the wants have changed since they were last compared.
    has_news: bool,
    harm: Harm,
    history: u64,
    /// The last leader's plan, whose coverage carries on where nothing has changed.
    inherited: Plan,
    /// [`Catalog::publication_stamp`] from just before the slot was made. `None` if the slot was resumed.
    stamp: Option<i64>,
    shapes: BTreeMap<ShapeId, Tracked>,
    /// [`Moment::NEVER`] while there is nothing to try again.
    retry_at: Moment,
}

impl Survey {
    pub fn new(
        sql: PgConnection,
        catalog: Catalog,
        history: u64,
        inherited: Plan,
        stamp: Option<i64>,
    ) -> Self {
        let (cache, (wants, harm, shapes)) = (CatalogCache::new(catalog), Default::default());
        Self {
            sql,
            cache,
            wants,
            has_news: true,
            harm,
            history,
            inherited,
            stamp,
            shapes,
            retry_at: Moment::NEVER,
        }
    }

    /// Compares the catalog with what was last seen. If anything differs, returns the shapes whose tables changed.
    /// Without `wants` it is only a glance, which leaves functions and enums for later.
    pub async fn look(
        &mut self,
        wants: Option<BTreeMap<ShapeId, Want>>,
    ) -> Result<Option<Vec<ShapeId>>, Problem> {
        let is_thorough = wants.is_some();
        if let Some(wants) = wants.filter(|wants| *wants != *self.wants) {
            self.cache.watch(&wants.values().map(|want| &want.shape.table).collect());
            (self.wants, self.has_news) = (wants.into(), true);
        }
        let has_news =
            self.cache.refresh(&mut self.sql, is_thorough).await? | std::mem::take(&mut self.has_news);
        let (wants, retry) = (self.wants.clone(), Moment::now() >= self.retry_at);
        if has_news {
            match self.cache.catalog.publication().state(&mut self.sql).await? {
                PublicationState::Missing => {
                    return Err(Problem::Behind("its publication was dropped".into()));
                }
                PublicationState::Suspended => return Err(Problem::Paused),
                PublicationState::Whole => self.watch_all_members().await?,
            }
        }
        let has_withdrawn = self.harm.end(&mut self.sql, &self.cache, has_news).await?;
        if !(has_news || retry || has_withdrawn) {
            return Ok(None);
        }

        let refusals = self.publish(&self.outdated(retry)).await;
        self.has_news = self.cache.refresh(&mut self.sql, false).await?;
        let outdated = self.outdated(retry);
        let is_same = outdated.is_empty() && self.shapes.len() == wants.len();
        let mut changed = vec![];
        for id in outdated {
            let (want, table) = (&wants[&id], self.cache.table(&wants[&id].shape.table));
            let (fingerprint, table) = (table.fingerprint(), table.having(&want.shape.columns).into_owned());
            let before = self.shapes.get(&id).map(|known| &known.followed).or(self.inherited.shapes.get(&id));
            changed.extend(before.filter(|before| before.fingerprint != fingerprint).map(|_| id));
            let decoding = self.decoding(id, want, &table, refusals.get(&id)).await?;
            self.track(id, want, &table, fingerprint, decoding);
        }
        self.shapes.retain(|id, _| wants.contains_key(id));
        self.inherited = Plan::default();
        let has_problem = self.shapes.values().any(|shape| shape.decoding.is_none());
        self.retry_at = if has_problem { Moment::now() + RETRY } else { Moment::NEVER };
        Ok((!is_same).then_some(changed))
    }

    /// The publication can harm a table that no route needs any more.
    async fn watch_all_members(&mut self) -> Result<(), Problem> {
        let mut names: BTreeSet<_> = self.wants.values().map(|want| &want.shape.table).collect();
        let leaves = names.iter().flat_map(|name| self.cache.table(name).leaves());
        let followed: Vec<_> = leaves.map(|leaf| i64::from(leaf.oid)).collect();
        let others = self.cache.catalog.publication().members(&mut self.sql, &followed).await?;
        names.extend(&others);
        if self.cache.watch(&names) {
            self.cache.refresh(&mut self.sql, false).await?;
        }
        Ok(())
    }

    fn outdated(&self, retry: bool) -> Vec<ShapeId> {
        let is_current = |id, want: &Want| {
            self.shapes.get(id).is_some_and(|known| {
                known.followed.want == *want
                    && known.followed.fingerprint == self.cache.table(&want.shape.table).fingerprint()
                    && (known.decoding.is_some() || !retry)
            })
        };
        self.wants.iter().filter(|(id, want)| !is_current(*id, want)).map(|(id, _)| *id).collect()
    }

    pub fn glance_query(&self) -> Arc<GlanceQuery> {
        self.cache.glance_query().clone()
    }

    pub fn has_materialized_view(&self) -> bool {
        self.cache.tables().any(Table::has_materialized_view)
    }

    /// Covers the shapes that have waited long enough, and says whether the plan has changed. Call it only once the
    /// decoder has the current rules.
    ///
    /// A transaction that was open when the slot was made, the table published or the rule installed may never be
    /// reported. Its id is lower than one taken afterwards, so it has ended once the oldest running id is higher.
    pub async fn start_coverage(&mut self, second_delete: Duration) -> Result<bool, Problem> {
        if self.horizons().any(|horizon| *horizon == Horizon::Untaken) {
            if self.cache.catalog.publication_stamp(&mut self.sql).await? != self.stamp {
                let why = "this minor version of Postgres can miss changes to a table published after the slot was made";
                return Err(Problem::Impassable(why.into()));
            }
            let xid = self.number("select pg_current_xact_id()::text::int8").await?;
            for horizon in self.horizons().filter(|horizon| **horizon == Horizon::Untaken) {
                *horizon = Horizon::Transaction(xid);
            }
        }
        let mut moved = false;
        if self.horizons().any(|horizon| matches!(horizon, Horizon::Transaction(_))) {
            let oldest = self.number("select pg_snapshot_xmin(pg_current_snapshot())::text::int8").await?;
            for shape in self.shapes.values_mut() {
                if matches!(shape.horizon, Some(Horizon::Transaction(xid)) if xid < oldest) {
                    shape.horizon = Some(Horizon::Time(Moment::now() + second_delete));
                    (shape.followed.generation, moved) = (Err(Problem::Settling.to_string()), true);
                }
            }
        }
        for shape in self.shapes.values_mut() {
            if matches!(shape.horizon, Some(Horizon::Time(due)) if due <= Moment::now()) {
                (shape.horizon, shape.followed.generation, moved) = (None, Ok(fastrand::u64(..)), true);
            }
        }
        Ok(moved)
    }

    fn horizons(&mut self) -> impl Iterator<Item = &mut Horizon> {
        self.shapes.values_mut().filter_map(|shape| shape.horizon.as_mut())
    }

    async fn number(&mut self, query: &'static str) -> Result<i64, Problem> {
        bounded(sqlx::query_scalar(query).fetch_one(&mut self.sql)).await
    }

    pub fn inherited(&self) -> &Plan {
        &self.inherited
    }

    pub fn plan(&self) -> Plan {
        let shapes = self.shapes.iter().map(|(id, shape)| (*id, shape.followed.clone())).collect();
        Plan { history: self.history, shapes }
    }

    pub fn rules(&self) -> HashMap<u32, Vec<Rule>> {
        let mut rules = HashMap::<_, Vec<_>>::new();
        for decoding in self.shapes.values().filter_map(|shape| shape.decoding.as_ref()) {
            for &leaf in &decoding.leaves {
                rules.entry(leaf).or_default().push(decoding.rule.clone());
            }
        }
        rules
    }

    /// Publishes the tables that can safely be. Returns what Postgres refused.
    async fn publish(&mut self, shapes: &[ShapeId]) -> HashMap<ShapeId, Problem> {
        let (catalog, mut outcomes, mut refusals) = (&self.cache.catalog, HashMap::new(), HashMap::new());
        for id in shapes {
            let shape = &self.wants[id].shape;
            let table = self.cache.table(&shape.table).having(&shape.columns);
            let is_safe = catalog.obstacle(&table).is_none();
            for leaf in table.leaves().filter(|leaf| is_safe && !leaf.published) {
                let outcome = match outcomes.entry(leaf.oid) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(catalog.publication().add(&mut self.sql, leaf).await),
                };
                if let Err(refusal) = outcome {
                    refusals.insert(*id, table.with_choices(refusal.clone()));
                    break;
                }
            }
        }
        refusals
    }

    /// The inner error is a problem with this shape alone.
    async fn decoding(
        &mut self,
        id: ShapeId,
        want: &Want,
        table: &Table,
        refusal: Option<&Problem>,
    ) -> Result<Result<Decoding, Problem>, Problem> {
        let columns =
            self.cache.catalog.columns(&mut self.sql, &want.shape.table, table, &want.shape.columns).await?;
        Ok(columns.and_then(|columns| {
            if let Some(obstacle) = self.cache.catalog.obstacle(table) {
                return Err(obstacle);
            }
            if let Some(leaf) = table.leaves().find(|leaf| !leaf.published) {
                return Err(refusal.cloned().unwrap_or_else(|| Problem::Locked(leaf.name.clone())));
            }
            let types = table.key_types(&columns);
            Ok(Decoding {
                rule: Rule { shape: id, columns, types, guarded: want.guard.is_some() },
                leaves: table.leaves().map(|leaf| leaf.oid).collect(),
                membership: table.membership(),
            })
        }))
    }

    fn track(
        &mut self,
        id: ShapeId,
        want: &Want,
        table: &Table,
        fingerprint: u64,
        decoding: Result<Decoding, Problem>,
    ) {
        let known = self.shapes.remove(&id);
        let inherited =
            self.inherited.shapes.get(&id).filter(|old| old.want == *want && old.fingerprint == fingerprint);
        let decoded_all_along = |decoding| {
            known
                .as_ref()
                .is_some_and(|known| known.horizon.is_none() && known.decoding.as_ref() == Some(decoding))
        };
        let (generation, horizon) = match (&decoding, inherited.map(|old| &old.generation)) {
            (Err(problem), _) => (Err(problem.to_string()), None),
            (Ok(_), Some(Ok(generation))) => (Ok(*generation), None),
            (Ok(decoding), _) if decoded_all_along(decoding) => (Ok(fastrand::u64(..)), None),
            (Ok(_), _) => (Err(Problem::OpenTransaction.to_string()), Some(Horizon::Untaken)),
        };
        if let Err(problem) = &decoding
            && known.is_none_or(|known| known.followed.generation != generation)
        {
            tracing::error!("cannot follow {}: {problem}", want.shape);
        }
        let decoding = decoding.ok();
        let types = decoding.as_ref().map_or_default(|decoding| decoding.rule.types.clone());
        let relations = table.leaves().map(|leaf| leaf.bare_name.clone()).collect();
        let followed = Followed { want: want.clone(), fingerprint, relations, types, generation };
        self.shapes.insert(id, Tracked { followed, decoding, horizon });
    }
}
