//! Turns decoded rows into the tags that they invalidate.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use foldhash::HashSet;
use pg_walstream::protocol::{ColumnInfo, LogicalReplicationMessage, LogicalReplicationParser, TupleData};
use smallvec::SmallVec;

use super::KeyChanges;
use crate::cache::{ShapeId, Tag};
use crate::postgres::{Column, KeyType, Problem};

/// Past this many rows in a transaction, or tags waiting to be applied, whole shapes are invalidated instead.
const MAX_TAGS: usize = 50_000;
/// Guard keys that may wait to be applied.
const MAX_KEYS: usize = 1_000_000;

/// How rows of one relation bear on one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub shape: ShapeId,
    pub columns: Vec<Column>,
    /// Empty if rows cannot be told apart.
    pub types: Vec<KeyType>,
    pub guarded: bool,
}

/// What has been decoded and not yet applied.
#[derive(Default)]
pub struct Changes {
    pub tags: HashSet<Tag>,
    pub keys: BTreeMap<ShapeId, KeyChanges>,
    /// The transactions that must be visible before any of this is applied.
    pub xids: Vec<u32>,
}

/// The old version of a changed row, as far as Postgres sent it.
#[derive(Clone, Copy)]
enum Old<'a> {
    /// An insert has none.
    Absent,
    /// Only the identity columns hold values; the rest is padding.
    Identity(&'a TupleData),
    Full(&'a TupleData),
}

/// The values of a shape's columns in one version of a row.
enum Key {
    Tagged(Tag),
    /// No tagged request can ask for it: a column is NULL or has no canonical form.
    Unmatchable,
    Unknown,
}

pub struct Decoder {
    parser: LogicalReplicationParser,
    /// Each relation's columns as the stream last described them, which can differ from the catalog's.
    layouts: HashMap<u32, Vec<ColumnInfo>>,
    pub rules: HashMap<u32, Vec<Rule>>,
    xid: u32,
    rows: usize,
}

impl Decoder {
    pub fn new() -> Self {
        let parser = LogicalReplicationParser::with_protocol_version(1);
        Self { parser, layouts: HashMap::new(), rules: HashMap::new(), xid: 0, rows: 0 }
    }

    pub fn begin(&mut self, xid: u32) {
        self.xid = xid;
    }

    pub fn commit(&mut self) {
        self.rows = 0;
    }

    pub fn is_in_bulk(&self) -> bool {
        self.rows > 100
    }

    /// True once in a while during a long transaction.
    pub fn is_at_checkpoint(&self) -> bool {
        self.rows.is_multiple_of(4096)
    }

    pub fn decode(&mut self, data: Bytes, changes: &mut Changes) -> Result<(), Problem> {
        use LogicalReplicationMessage as Message;
        fn old(tuple: &TupleData, kind: char) -> Old<'_> {
            if kind == 'O' { Old::Full(tuple) } else { Old::Identity(tuple) }
        }
        let parsed =
            self.parser.parse_wal_message_bytes(data).map_err(|e| Problem::Impassable(e.to_string()))?;
        match parsed.message {
            Message::Relation { relation_id, columns, .. } => drop(self.layouts.insert(relation_id, columns)),
            Message::Insert { relation_id, tuple } => {
                self.row(relation_id, Old::Absent, Some(&tuple), changes)
            }
            Message::Update { relation_id, old_tuple, new_tuple, key_type } => {
                // With no old version, the identity columns have not changed.
                let old = old(old_tuple.as_ref().unwrap_or(&new_tuple), key_type.unwrap_or('K'));
                self.row(relation_id, old, Some(&new_tuple), changes);
            }
            Message::Delete { relation_id, old_tuple, key_type } => {
                self.row(relation_id, old(&old_tuple, key_type), None, changes);
            }
            Message::Truncate { relation_ids, .. } => {
                for rule in relation_ids.iter().filter_map(|oid| self.rules.get(oid)).flatten() {
                    changes.wait_for(self.xid);
                    changes.invalidate_all(rule.shape);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn row(&mut self, oid: u32, old: Old, new: Option<&TupleData>, changes: &mut Changes) {
        let Some(rules) = self.rules.get(&oid) else { return };
        let layout = self.layouts.get(&oid).map_or(&[][..], Vec::as_slice);
        self.rows += 1;
        changes.wait_for(self.xid);
        for rule in rules {
            changes.tags.insert(rule.shape.any_row());
            if rule.types.is_empty() {
                continue;
            }
            let old_value = |index: usize| match old {
                Old::Full(tuple) => tuple.get_column(index),
                Old::Identity(tuple) => tuple.get_column(index).filter(|_| layout[index].is_key()),
                Old::Absent => None,
            };
            let before = (!matches!(old, Old::Absent)).then(|| rule.key(layout, old_value));
            let after = new.map(|tuple| {
                rule.key(layout, |index| {
                    tuple.get_column(index).filter(|value| !value.is_unchanged()).or_else(|| old_value(index))
                })
            });
            let exact = self.rows.max(changes.tags.len()) <= MAX_TAGS;
            for key in before.iter().chain(&after) {
                match key {
                    Key::Tagged(tag) if exact => changes.tags.insert(*tag),
                    Key::Tagged(_) | Key::Unknown => changes.tags.insert(rule.shape.whole()),
                    Key::Unmatchable => continue,
                };
            }
            if rule.guarded {
                changes.record_key(rule.shape, after);
            }
        }
    }
}

impl Rule {
    fn key<'a>(
        &self,
        layout: &[ColumnInfo],
        value_at: impl Fn(usize) -> Option<&'a pg_walstream::protocol::ColumnData>,
    ) -> Key {
        let mut values = SmallVec::<&str, 4>::new();
        for column in &self.columns {
            let index =
                layout.iter().position(|sent| *sent.name == column.name && sent.type_id == column.type_oid);
            match index.and_then(&value_at).map(|value| (value, str::from_utf8(value.as_bytes()))) {
                Some((value, _)) if value.is_null() => return Key::Unmatchable,
                Some((value, Ok(text))) if value.is_text() => values.push(text),
                _ => return Key::Unknown,
            }
        }
        self.shape.value(&self.types, values).map_or(Key::Unmatchable, Key::Tagged)
    }
}

impl Changes {
    pub fn invalidate_all(&mut self, shape: ShapeId) {
        self.tags.extend([shape.whole(), shape.any_row()]);
    }

    fn wait_for(&mut self, xid: u32) {
        if self.xids.last() != Some(&xid) {
            self.xids.push(xid);
        }
    }

    /// An update counts even if its key is the same: it moves the row, perhaps to behind a running scan.
    fn record_key(&mut self, shape: ShapeId, new: Option<Key>) {
        let keys = self.keys.entry(shape).or_default();
        match new {
            None => keys.deleted += 1,
            Some(Key::Tagged(tag)) if keys.present.len() < MAX_KEYS => keys.present.push(tag),
            Some(Key::Tagged(_) | Key::Unknown) => keys.lost = true,
            Some(Key::Unmatchable) => {}
        }
    }
}
