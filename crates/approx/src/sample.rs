//! Holds a uniform sample of a table's rows. A value is bytes that only the server can read, so its position along each
//! axis is stored beside it.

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
    /// The values are distinct, and `None` is NULL.
    pub(crate) values: Vec<Option<ByteBuf>>,
    /// A point has two axes, a number or a time has one, and a category has none.
    pub(crate) axes: usize,
    /// Each value has `axes` positions here.
    pub(crate) places: Vec<f64>,
    /// Each row has the position of its value in `values`.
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

    /// Adds a row. `place` is called for each axis, but only if the value is new.
    pub fn push(&mut self, value: Option<Vec<u8>>, place: impl Fn(usize) -> Option<f64>) {
        let code = *self.known.entry(value.map(ByteBuf::from)).or_insert_with_key(|value| {
            self.places.extend((0..self.axes).map(|axis| place(axis).unwrap_or(f64::NEG_INFINITY)));
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        });
        self.codes.push(code);
    }
}
