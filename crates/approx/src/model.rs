//! Defines a trained model, which holds generated rows and the real rows that show how far to trust them.

use envelope::{Format, Unreadable};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A change to these types needs a new version.
const FORMAT: Format = Format { mark: b"STISAPRX", version: 1 };

/// A model's rows are the real ones, stratum by stratum, followed by the generated ones in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableModel {
    pub origin: SampleOrigin,
    pub table_rows: f64,
    pub columns: Vec<ModelColumn>,
    /// This share of the 95% intervals held on random box filters.
    pub coverage: f64,
    pub(crate) strata: Vec<Stratum>,
    /// Each real row has the number of the generated row that stands for it, counted from the first generated row.
    pub(crate) twins: Vec<u16>,
    /// Each generated row stands for this many held-out rows.
    pub(crate) weights: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelColumn {
    /// `None` is NULL.
    pub values: Vec<Option<ByteBuf>>,
    /// Each row has the position of its value in `values`.
    pub codes: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stratum {
    /// The stratum has this share of the table's rows.
    pub share: f64,
    pub held_out: usize,
    /// The model keeps this many real rows of the stratum, and as many generated ones.
    pub kept: usize,
}

/// Describes the table as it was when the sample was drawn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SampleOrigin {
    /// Each column has its attribute number, its type's OID and its type modifier.
    pub columns: Vec<(i16, u32, i32)>,
    pub leaves: Vec<Leaf>,
    /// The server's statistics counters were last reset at this time.
    pub counters_since: i64,
    /// Each probe locates a sampled row by leaf, page and item. Probes show a change before the counters do.
    pub probes: Vec<(u32, u32, u16)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub table: u32,
    /// The relfilenode changes when the table is truncated or rewritten.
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

    /// Returns whether an estimate needs the query's result for the row. A generated row of weight zero adds nothing.
    pub fn counts(&self, row: usize) -> bool {
        row.checked_sub(self.twins.len()).is_none_or(|generated| self.weights[generated] > 0)
    }
}
