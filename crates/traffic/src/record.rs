//! Defines what is kept of a statement. These types are the stored format: changing one needs a new version in
//! `FORMAT`.

use std::num::NonZeroU64;

use envelope::Format;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The file that carries the store's entries over a restart has this format.
pub const FORMAT: Format = Format { mark: b"STISTRAF", version: 1 };

pub type Microseconds = i64;

/// Executions with the same identity are one statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The fingerprint hashes the query tree without its constants.
    pub fingerprint: u64,
    pub database: u32,
    pub role: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub calls: f64,
    /// This many calls did not fail. The sums below cover only those.
    pub finished: f64,
    /// The time is that in the executor, less the time of nested statements that were captured.
    pub milliseconds: f64,
    pub rows_written: f64,
    /// Sums the planner's cost of the plans that ran. Beside the time, the sum says what a unit of cost is worth.
    pub plan_cost: f64,
}

impl Usage {
    /// Applies `rule` field by field.
    pub fn combine(self, other: Self, rule: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_array(std::array::from_fn(|field| rule(self.to_array()[field], other.to_array()[field])))
    }

    /// Returns the usage since `before`. If the calls fell, the counters were reset, and all of `self` is new.
    pub fn since(self, before: Self) -> Self {
        if self.calls < before.calls { self } else { self.combine(before, |now, then| (now - then).max(0.0)) }
    }

    pub(crate) fn to_array(self) -> [f64; 5] {
        [self.calls, self.finished, self.milliseconds, self.rows_written, self.plan_cost]
    }

    pub(crate) fn from_array([calls, finished, milliseconds, rows_written, plan_cost]: [f64; 5]) -> Self {
        Self { calls, finished, milliseconds, rows_written, plan_cost }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub identity: Identity,
    /// The total counts from when the statement entered the store.
    pub total: Usage,
    /// Recent usage is the total with old traffic decayed.
    pub recent: Usage,
    /// `recent` has decayed up to this moment.
    pub as_of: Microseconds,
    /// The newest sample comes first, and there is always at least one.
    pub samples: Vec<Sample>,
    /// The server gave the latest call this identifier, if it computes them. The file does not store it.
    #[serde(skip)]
    pub query_id: Option<NonZeroU64>,
}

/// A sample is one execution, with all that it takes to plan it again. Texts are in the database's encoding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub text: ByteBuf,
    /// `text` is only the start of a statement too long to keep.
    pub cut: bool,
    /// A sample from a trigger may hold values from columns that its role may not read.
    pub in_trigger: bool,
    pub uses_temporary_table: bool,
    pub parameters: Vec<Parameter>,
    pub variables: Vec<Variable>,
    /// Each setting is a name and a value.
    pub settings: Vec<(ByteBuf, ByteBuf)>,
    /// Each column is a table's OID and an attribute number.
    pub updated_columns: Vec<(u32, i16)>,
}

impl Sample {
    /// A longer text is cut.
    pub const LONGEST_TEXT: usize = 1 << 20;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// The number is the `n` of `$n`.
    pub number: i32,
    pub type_oid: u32,
    pub value: ParameterValue,
}

/// A datum is kept as the server holds it. Turning it into text would run a type's code inside the user's statement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParameterValue {
    Null,
    ByValue(u64),
    ByReference(ByteBuf),
    /// The value is too large to keep, or its type's layout can change. It is planned as an unknown value.
    Omitted,
}

/// Marks a place where a statement inside a function names one of the function's variables.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    /// The offset counts bytes from the start of the text.
    pub offset: i32,
    pub parameter: i32,
}
