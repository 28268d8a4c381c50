//! What training leaves: generated rows, and real ones that say how far to trust them.

use envelope::{Format, Unreadable};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A change to these types needs a new version.
const FORMAT: Format = Format { mark: b"STISAPRX", version: 1 };

/// Its rows are the real ones, stratum by stratum, and then the generated ones in the same way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableModel {
    pub origin: SampleOrigin,
    pub table_rows: f64,
    pub columns: Vec<ModelColumn>,
    /// The share of 95% intervals that held, on random boxes.
    pub coverage: f64,
    pub(crate) strata: Vec<Stratum>,
    /// For each real row, the generated row that stands for it, counted from the first of those.
    pub(crate) twins: Vec<u16>,
    /// For each generated row, the held-out rows that it stands for.
    pub(crate) weights: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelColumn {
    /// `None` is NULL.
    pub values: Vec<Option<ByteBuf>>,
    /// For each row, which of them it has.
    pub codes: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stratum {
    /// Of the table's rows.
    pub share: f64,
    pub held_out: usize,
    /// The real rows in the model, and the generated ones.
    pub kept: usize,
}

/// The table as it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SampleOrigin {
    /// For each column, its number, its type and that type's modifier.
    pub columns: Vec<(i16, u32, i32)>,
    pub leaves: Vec<Leaf>,
    /// When the server's counters were last reset.
    pub counters_since: i64,
    /// Some rows' places: a leaf, a page and an item. They show a change before the counters do.
    pub probes: Vec<(u32, u32, u16)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub table: u32,
    /// Changes when it is truncated or rewritten.
    pub file: u32,
    pub pages: u32,
    pub inserted: i64,
    pub updated_or_deleted: i64,
}

impl TableModel {
    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        FORMAT.decode(bytes)
    }

    pub fn rows(&self) -> usize {
        2 * self.twins.len()
    }

    /// Whether an estimate needs to know what the query makes of the row.
    pub fn counts(&self, row: usize) -> bool {
        row.checked_sub(self.twins.len()).is_none_or(|generated| self.weights[generated] > 0)
    }
}
