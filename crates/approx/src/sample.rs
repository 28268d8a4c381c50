//! Rows drawn evenly from a table. A value is bytes that only the server can read, with its place beside them.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::model::SampleOrigin;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableSample {
    pub origin: SampleOrigin,
    pub table_rows: f64,
    /// The grouping columns come first.
    pub columns: Vec<SampleColumn>,
    pub grouping: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SampleColumn {
    /// Distinct; `None` is NULL.
    pub(crate) values: Vec<Option<ByteBuf>>,
    /// Two for a point, one for a number or a time, and none for a category.
    pub(crate) axes: usize,
    /// `axes` for each value.
    pub(crate) places: Vec<f64>,
    /// For each row, which value it has.
    pub(crate) codes: Vec<u32>,
    #[serde(skip)]
    known: FxHashMap<Option<ByteBuf>, u32>,
}

impl TableSample {
    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.codes.len())
    }
}

impl SampleColumn {
    pub fn new(axes: usize) -> Self {
        Self { axes, ..Self::default() }
    }

    /// Adds a row. `place` is asked for each axis of a value that is new.
    pub fn push(&mut self, value: Option<Vec<u8>>, place: impl Fn(usize) -> Option<f64>) {
        let code = *self.known.entry(value.map(ByteBuf::from)).or_insert_with_key(|value| {
            self.places.extend((0..self.axes).map(|axis| place(axis).unwrap_or(f64::NEG_INFINITY)));
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        });
        self.codes.push(code);
    }
}
