//! Keeps the plan in step with the catalog: publishes tables, notices schema changes, and starts coverage.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use sqlx::PgConnection;

use super::changes::Rule;
use super::{Followed, Plan, Want};
use crate::cache::ShapeId;
use crate::clock::Moment;
use crate::config::TableName;
use crate::postgres::{Catalog, Problem, Publication, Table, bounded};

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
    catalog: Catalog,
    publication: String,
    history: u64,
    /// The last leader's plan, whose coverage carries on where nothing has changed.
    inherited: Plan,
    /// [`Catalog::publication_stamp`] from just before the slot was made. `None` if the slot was resumed.
    stamp: Option<i64>,
    shapes: BTreeMap<ShapeId, Tracked>,
    retry_at: Moment,
}

impl Survey {
    pub fn new(
        sql: PgConnection,
        catalog: Catalog,
        publication: &str,
        history: u64,
        inherited: Plan,
        stamp: Option<i64>,
    ) -> Self {
        let (publication, shapes) = (publication.into(), BTreeMap::new());
        Self { sql, catalog, publication, history, inherited, stamp, shapes, retry_at: Moment::LONG_AGO }
    }

    /// Compares the catalog with what was last seen. If anything differs, returns the shapes whose tables changed.
    pub async fn look(&mut self, wants: &BTreeMap<ShapeId, Want>) -> Result<Option<Vec<ShapeId>>, Problem> {
        let names: Vec<_> =
            wants.values().map(|want| &want.shape.table).collect::<BTreeSet<_>>().into_iter().collect();
        let mut tables = self.read(&names).await?;
        let retry = Moment::now() >= self.retry_at;
        let outdated = |survey: &Self, tables: &HashMap<&TableName, Table>| -> Vec<ShapeId> {
            let current = |id, want: &Want| {
                survey.shapes.get(id).is_some_and(|known| {
                    known.followed.want == *want
                        && known.followed.fingerprint == tables[&want.shape.table].fingerprint()
                        && (known.decoding.is_some() || !retry)
                })
            };
            wants.iter().filter(|(id, want)| !current(*id, want)).map(|(id, _)| *id).collect()
        };
        let due = outdated(self, &tables);
        if due.is_empty() && self.shapes.len() == wants.len() {
            return Ok(None);
        }

        let refusals = self.publish(due.iter().map(|id| &wants[id].shape.table).collect(), &tables).await?;
        tables = self.read(&names).await?;
        self.retry_at = Moment::now() + RETRY;
        let mut changed = vec![];
        for id in outdated(self, &tables) {
            let (want, table) = (&wants[&id], &tables[&wants[&id].shape.table]);
            let before = self.shapes.get(&id).map(|known| &known.followed).or(self.inherited.shapes.get(&id));
            changed.extend(before.filter(|before| before.fingerprint != table.fingerprint()).map(|_| id));
            let decoding = self.decoding(id, want, table, refusals.get(&want.shape.table)).await?;
            self.track(id, want, table, decoding);
        }
        self.shapes.retain(|id, _| wants.contains_key(id));
        self.inherited = Plan::default();
        Ok(Some(changed))
    }

    /// Whether a guarded table differs from what [`Survey::look`] last saw.
    pub async fn has_changed_under_a_guard(&mut self) -> Result<bool, Problem> {
        let guarded = self.shapes.values().map(|shape| &shape.followed).filter(|it| it.want.guard.is_some());
        let (names, known): (Vec<_>, Vec<_>) =
            guarded.map(|it| (&it.want.shape.table, it.fingerprint)).unzip();
        Ok(self.catalog.tables(&mut self.sql, &names).await?.iter().map(Table::fingerprint).ne(known))
    }

    /// Covers the shapes that have waited long enough, and says whether the plan has changed. Call it only once the
    /// decoder has the current rules.
    ///
    /// A transaction that was open when the slot was made, the table published or the rule installed may never be
    /// reported. Its id is lower than one taken afterwards, so it has ended once the oldest running id is higher.
    pub async fn start_coverage(&mut self, second_delete: Duration) -> Result<bool, Problem> {
        if self.horizons().any(|horizon| *horizon == Horizon::Untaken) {
            if self.catalog.publication_stamp(&mut self.sql).await? != self.stamp {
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

    async fn read<'a>(&mut self, names: &[&'a TableName]) -> Result<HashMap<&'a TableName, Table>, Problem> {
        Ok(names.iter().copied().zip(self.catalog.tables(&mut self.sql, names).await?).collect())
    }

    /// Publishes the tables that can safely be. Returns what Postgres refused.
    async fn publish<'a>(
        &mut self,
        names: BTreeSet<&'a TableName>,
        tables: &HashMap<&TableName, Table>,
    ) -> Result<HashMap<&'a TableName, Problem>, Problem> {
        let publication = Publication(&self.publication);
        if !publication.exists(&mut self.sql).await? {
            return Err(Problem::Behind("its publication was dropped".into()));
        }
        let mut refusals = HashMap::new();
        for name in names.into_iter().filter(|name| self.catalog.obstacle(&tables[name]).is_none()) {
            for leaf in tables[name].leaves().filter(|leaf| !leaf.published) {
                if let Err(refusal) = publication.add(&mut self.sql, leaf).await {
                    refusals.insert(name, refusal);
                    break;
                }
            }
        }
        Ok(refusals)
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
            self.catalog.columns(&mut self.sql, &want.shape.table, table, &want.shape.columns).await?;
        Ok(columns.and_then(|columns| {
            if let Some(obstacle) = self.catalog.obstacle(table) {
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

    fn track(&mut self, id: ShapeId, want: &Want, table: &Table, decoding: Result<Decoding, Problem>) {
        let fingerprint = table.fingerprint();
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
