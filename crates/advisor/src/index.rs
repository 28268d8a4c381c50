//! Describes an index as the advisor sees it. Every name and expression is SQL that the server has quoted and
//! qualified.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use itertools::Itertools;

pub type TableId = u32;

/// The indexes whose names start with this count against the budget.
pub const NAME_PREFIX: &str = "stis_";

/// A BRIN range is a quarter of the server's default. The index is still only kilobytes, and a short time window reads
/// a quarter as much.
pub const BRIN_RANGE_PAGES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Method {
    Btree,
    Hash,
    Gist,
    SpGist,
    Gin,
    Brin,
}

impl Method {
    pub const ALL: [Self; 6] = [Self::Btree, Self::Hash, Self::Gist, Self::SpGist, Self::Gin, Self::Brin];

    pub fn name(self) -> &'static str {
        ["btree", "hash", "gist", "spgist", "gin", "brin"][self as usize]
    }
}

/// An operand is a column, or an expression in parentheses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Operand {
    pub sql: Arc<str>,
    /// The operand reads these columns, whose names are quoted.
    pub columns: Arc<[Arc<str>]>,
    /// Some row could make the expression raise an error.
    pub may_raise: bool,
}

impl Operand {
    pub fn column(quoted_name: &str) -> Self {
        let sql: Arc<str> = quoted_name.into();
        Self { columns: [sql.clone()].into(), sql, may_raise: false }
    }

    pub fn is_column(&self) -> bool {
        self.columns.first() == Some(&self.sql)
    }

    pub fn shares_a_column_with(&self, other: &Self) -> bool {
        self.columns.iter().any(|column| other.columns.contains(column))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub operand: Operand,
    /// `None` stands for the operand's own collation.
    pub collation: Option<Arc<str>>,
    /// `None` stands for the type's default operator class.
    pub class: Option<Arc<str>>,
    pub descending: bool,
    pub nulls_first: bool,
}

impl Key {
    pub fn plain(operand: Operand) -> Self {
        Self { operand, collation: None, class: None, descending: false, nulls_first: false }
    }

    fn mirrored(&self) -> Self {
        Self { descending: !self.descending, nulls_first: !self.nulls_first, ..self.clone() }
    }

    fn sql(&self) -> String {
        let collation = self.collation.as_ref().map(|name| format!("COLLATE {name}"));
        let order = match (self.descending, self.nulls_first) {
            (false, false) => None,
            (false, true) => Some("NULLS FIRST"),
            (true, true) => Some("DESC"),
            (true, false) => Some("DESC NULLS LAST"),
        };
        [Some(&*self.operand.sql), collation.as_deref(), self.class.as_deref(), order].into_iter().flatten().join(" ")
    }
}

/// A btree reads as well backwards, so of an order and its mirror only the one that starts ascending is used.
pub(crate) fn starting_ascending(keys: &[Key]) -> Vec<Key> {
    let flip = keys.first().is_some_and(|key| key.descending);
    keys.iter().map(|key| if flip { key.mirrored() } else { key.clone() }).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Index {
    pub table: TableId,
    pub method: Method,
    pub keys: Vec<Key>,
    /// The included columns are sorted.
    pub include: Vec<Operand>,
    /// All of these conditions hold for the rows in the index. They are sorted.
    pub predicate: Vec<Operand>,
}

impl Index {
    pub fn new(table: TableId, method: Method, keys: &[Key]) -> Self {
        Self { table, method, keys: starting_ascending(keys), include: Vec::new(), predicate: Vec::new() }
    }

    /// Returns a copy that also includes those of `columns` that this index does not store yet.
    pub fn including<'a>(&self, columns: impl IntoIterator<Item = &'a Operand>) -> Self {
        let missing = columns.into_iter().filter(|column| !self.stores(column));
        Self { include: missing.cloned().chain(self.include.clone()).sorted().dedup().collect(), ..self.clone() }
    }

    pub fn restricted_to(&self, predicate: impl IntoIterator<Item = Operand>) -> Self {
        Self {
            predicate: predicate.into_iter().chain(self.predicate.clone()).sorted().dedup().collect(),
            ..self.clone()
        }
    }

    /// Returns the text that follows the table's name in CREATE INDEX.
    pub fn definition(&self) -> String {
        let mut sql = format!("USING {} ({})", self.method.name(), self.keys.iter().map(Key::sql).join(", "));
        if !self.include.is_empty() {
            sql += &format!(" INCLUDE ({})", self.include.iter().map(|column| &column.sql).join(", "));
        }
        if self.method == Method::Brin {
            sql += &format!(" WITH (pages_per_range = {BRIN_RANGE_PAGES}, autosummarize = on)");
        }
        sql + &self.predicate_sql().map_or(String::new(), |predicate| format!(" WHERE {predicate}"))
    }

    pub fn predicate_sql(&self) -> Option<String> {
        (!self.predicate.is_empty()).then(|| self.predicate.iter().map(|condition| &condition.sql).join(" AND "))
    }

    /// Hashes the definition, without the table. Models store the digest, so it must not change between releases.
    pub fn digest(&self) -> u32 {
        crc32fast::hash(self.definition().as_bytes())
    }

    pub fn stored(&self) -> impl Iterator<Item = &Operand> {
        self.keys.iter().map(|key| &key.operand).chain(&self.include)
    }

    /// An index on an expression needs an ANALYZE of its table once it is built.
    pub fn has_expression(&self) -> bool {
        self.stored().any(|operand| !operand.is_column())
    }

    pub fn stores(&self, operand: &Operand) -> bool {
        self.stored().any(|stored| stored == operand)
    }

    /// Returns the columns whose update means a new entry in this index.
    pub fn columns(&self) -> impl Iterator<Item = &Arc<str>> {
        self.stored().chain(&self.predicate).flat_map(|operand| operand.columns.iter())
    }

    pub fn same_but_for_table(&self, other: &Self) -> bool {
        (self.method, &self.keys, &self.include, &self.predicate)
            == (other.method, &other.keys, &other.include, &other.predicate)
    }

    /// Returns whether every scan of `other` can run on this index instead. Only a btree serves its prefixes.
    pub fn covers(&self, other: &Self) -> bool {
        let keys_serve = match self.method {
            Method::Btree => self.keys.starts_with(&other.keys),
            _ => self.keys == other.keys,
        };
        (self.table, self.method, &self.predicate) == (other.table, other.method, &other.predicate)
            && keys_serve
            && other.include.iter().all(|column| self.stores(column))
    }
}
