//! The relations that stand behind one name in the config.

use std::borrow::Cow;

use sqlx::FromRow;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{KeyType, Problem};
use crate::config::quote_identifier;

/// A table, partition or view.
#[derive(Clone, Debug, PartialEq, FromRow)]
pub struct Relation {
    pub(super) root: i32,
    /// The relation of that name which this one stands behind.
    #[sqlx(try_from = "i64")]
    top: u32,
    #[sqlx(try_from = "i64")]
    pub oid: u32,
    /// Quoted for SQL.
    pub name: String,
    schema: String,
    pub bare_name: String,
    /// Empty unless it has the name itself.
    columns: Vec<String>,
    pub(super) kind: String,
    pub(super) logged: bool,
    pub full_identity: bool,
    /// The columns whose old values Postgres sends, unless the identity is FULL.
    pub identity: Vec<String>,
    /// Generated columns that are not published. From Postgres 18 on, one in the identity makes updates fail.
    unsent: Vec<String>,
    pub published: bool,
    /// The publication names it, rather than its schema or parent.
    listed: bool,
    pub(super) filtered: bool,
    /// What it is, if an extension keeps its rows elsewhere.
    #[sqlx(skip)]
    pub(super) elsewhere: Option<&'static str>,
    pub(super) functions: Vec<i64>,
    pub(super) composites: Vec<i64>,
    /// Its definition includes that of a function, enum or composite type.
    pub(super) uses_objects: bool,
    membership: String,
    definition: String,
}

/// Empty if there is no such table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// In the order of their oids.
    pub(super) relations: Vec<Relation>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub type_oid: u32,
    /// `None` if the feed cannot tell rows apart by it.
    pub key_type: Option<KeyType>,
}

impl Relation {
    /// Whether the application's updates would still work, once this is published with FULL identity.
    pub fn can_have_full_identity(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Why Postgres refuses UPDATE and DELETE on it while it is published.
    pub(super) fn lack_of_identity(&self) -> Option<Problem> {
        if !self.full_identity && self.identity.is_empty() {
            return Some(Problem::NoIdentity(self.name.clone()));
        }
        let is_unsent = self.unsent.iter().any(|column| self.full_identity || self.identity.contains(column));
        is_unsent.then(|| Problem::GeneratedIdentity(self.name.clone()))
    }

    /// Whether the application's updates fail until it is taken out of the publication.
    pub fn is_harmed(&self) -> bool {
        self.kind == "r" && self.listed && self.lack_of_identity().is_some()
    }
}

impl Table {
    /// The relations that have the name. Without a schema there may be several.
    pub fn roots(&self) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|relation| relation.oid == relation.top)
    }

    /// The relations that hold rows, and so appear in the stream.
    pub fn leaves(&self) -> impl Iterator<Item = &Relation> {
        let distinct = self.relations.chunk_by(|one, other| one.oid == other.oid).map(|same| &same[0]);
        distinct.filter(|relation| relation.kind == "r")
    }

    pub fn leaves_of(&self, root: &Relation) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|relation| relation.top == root.oid && relation.kind == "r")
    }

    /// Without the namesakes that lack one of these columns, and so cannot be meant. All stay if all lack one.
    pub fn having(&self, columns: &[String]) -> Cow<'_, Self> {
        let has_all = |root: &&Relation| columns.iter().all(|column| root.columns.contains(column));
        let meant: Vec<_> = self.roots().filter(has_all).map(|root| root.oid).collect();
        if meant.is_empty() || meant.len() == self.roots().count() {
            return Cow::Borrowed(self);
        }
        let relations = self.relations.iter().filter(|relation| meant.contains(&relation.top));
        Cow::Owned(Self { relations: relations.cloned().collect() })
    }

    /// Adds to a problem that it may be with a table that was not meant.
    pub fn with_choices(&self, problem: Problem) -> Problem {
        let qualified = |root: &Relation| format!("{}.{}", root.schema, quote_identifier(&root.bare_name));
        match self.roots().take(10).map(qualified).collect::<Vec<_>>() {
            choices if choices.len() > 1 => Problem::Ambiguous(choices.join(" or "), Box::new(problem)),
            _ => problem,
        }
    }

    pub fn is_view(&self) -> bool {
        self.roots().any(|root| matches!(root.kind.as_str(), "v" | "m"))
    }

    /// Whether its rows can change with no word in the stream.
    pub fn has_materialized_view(&self) -> bool {
        self.relations.iter().any(|relation| relation.kind == "m")
    }

    /// How to name it in `FOR TABLE`. A partitioned table with a key hands that on to partitions that are yet to be made.
    pub(super) fn publishable_names(&self) -> impl Iterator<Item = String> {
        self.roots().flat_map(|root| {
            let is_alone = root.kind == "r" && self.leaves_of(root).count() == 1;
            match is_alone || (root.kind == "p" && !root.identity.is_empty()) {
                true => vec![root.name.clone()],
                false => self.leaves_of(root).map(|leaf| format!("ONLY {}", leaf.name)).collect(),
            }
        })
    }

    /// Changes whenever the definition of anything behind the name does, or its place in the publication.
    pub fn fingerprint(&self) -> u64 {
        self.digest(self.membership(), |relation| relation.elsewhere.unwrap_or(&relation.definition))
    }

    /// Changes whenever a relation joins or leaves the name or the publication.
    pub fn membership(&self) -> u64 {
        self.digest(0, |relation| &relation.membership)
    }

    fn digest(&self, seed: u64, part: fn(&Relation) -> &str) -> u64 {
        self.relations.iter().fold(seed, |seed, relation| xxh3_64_with_seed(part(relation).as_bytes(), seed))
    }

    /// How rows are told apart by these columns. Empty if they cannot be.
    pub fn key_types(&self, columns: &[Column]) -> Vec<KeyType> {
        let types: Option<Vec<_>> = columns.iter().map(|column| column.key_type).collect();
        types.filter(|_| !self.is_view()).unwrap_or_default()
    }
}
