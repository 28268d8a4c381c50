//! Implements the paper's encodings of a statement and of an index, over a vocabulary of columns.

use advisor::upkeep::Change;
use advisor::workload::Statement;
use advisor::{Clause, Index};

/// Gives each column one of `width` places.
#[derive(Clone, Copy)]
pub struct Vocabulary {
    pub width: usize,
    pub place: fn(&str) -> usize,
}

/// Columns share places by a hash of their names, so a model outlives added and dropped columns, a restore, and any
/// number of them.
pub const HASHED: Vocabulary =
    Vocabulary { width: 64, place: |column| crc32fast::hash(column.as_bytes()) as usize % 64 };

/// The clauses are in the paper's order.
pub const CLAUSES: [Clause; 5] = [Clause::Where, Clause::GroupBy, Clause::Having, Clause::OrderBy, Clause::Join];

impl Vocabulary {
    /// Encodes which of INSERT, UPDATE, SELECT and DELETE the statement is, and then its target columns.
    pub fn head(self, statement: &Statement) -> Vec<f32> {
        let change = statement.writes.first().map(|write| &write.change);
        let (kind, updated) = match change {
            Some(Change::Insert) => (0, &[][..]),
            Some(Change::Update(columns)) => (1, &columns[..]),
            None => (2, &[][..]),
            Some(Change::Delete) => (3, &[][..]),
        };
        let targets = mentioned(statement, Clause::Target).chain(updated.iter().map(|column| &**column));
        [one_hot(kind, 4), self.multi_hot(targets)].concat()
    }

    /// Encodes the kind of clause, and then its columns, including those in nested queries. Returns `None` if the
    /// statement lacks the clause.
    pub fn clause(self, statement: &Statement, clause: Clause) -> Option<Vec<f32>> {
        let kind = CLAUSES.iter().position(|&it| it == clause)?;
        mentioned(statement, clause).next()?;
        Some([one_hot(kind, CLAUSES.len()), self.multi_hot(mentioned(statement, clause))].concat())
    }

    /// Encodes an index's path in its table's trie. A column counts for less the deeper it lies.
    pub fn path(self, index: &Index) -> Vec<f32> {
        let mut places = vec![0.0; self.width];
        for (depth, operand) in (1_u8..).zip(index.stored()) {
            operand.columns.iter().for_each(|column| places[(self.place)(column)] += 1.0 / f32::from(depth));
        }
        places
    }

    fn multi_hot<'a>(self, columns: impl Iterator<Item = &'a str>) -> Vec<f32> {
        let mut places = vec![0.0; self.width];
        columns.for_each(|column| places[(self.place)(column)] = 1.0);
        places
    }
}

pub(crate) fn one_hot(place: usize, width: usize) -> Vec<f32> {
    (0..width).map(|it| f32::from(it == place)).collect()
}

fn mentioned(statement: &Statement, clause: Clause) -> impl Iterator<Item = &str> {
    statement.scans.iter().flat_map(|scan| &scan.mentions).filter(move |it| it.0 == clause).map(|it| &*it.1)
}
