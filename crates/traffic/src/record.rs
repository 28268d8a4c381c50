//! What is kept of a statement. These types are the stored format: changing one needs a new version in `FORMAT`.

use std::num::NonZeroU64;

use envelope::Format;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// This is the format of the file that carries the store's entries over a restart.
pub const FORMAT: Format = Format { mark: b"STISTRAF", version: 1 };

pub type Microseconds = i64;

/// Executions with the same identity are one statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// A hash of the query tree that leaves out constants.
    pub fingerprint: u64,
    pub database: u32,
    pub role: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub calls: f64,
    /// The calls that did not fail. The sums below cover only these.
    pub finished: f64,
    /// Time in the executor, less that of the captured statements it ran.
    pub milliseconds: f64,
    pub rows_written: f64,
    /// The planner's cost of the plans that ran. Beside the time, it says what a unit of cost is worth.
    pub plan_cost: f64,
}

impl Usage {
    /// Field by field.
    pub fn combine(self, other: Self, rule: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_array(std::array::from_fn(|field| rule(self.to_array()[field], other.to_array()[field])))
    }

    /// Counters that fell were reset.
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
    /// Since the statement entered the store.
    pub total: Usage,
    /// The same, with old traffic faded.
    pub recent: Usage,
    /// The moment up to which `recent` has faded.
    pub as_of: Microseconds,
    /// Newest first; never empty.
    pub samples: Vec<Sample>,
    /// This is the server's own identifier of the latest call, if it computes those. It is not stored.
    #[serde(skip)]
    pub query_id: Option<NonZeroU64>,
}

/// One execution, with all that it takes to plan it again. Texts are in the database's encoding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub text: ByteBuf,
    /// `text` is only the start of a statement too long to keep.
    pub cut: bool,
    /// Then it may hold values from columns that its role may not read.
    pub in_trigger: bool,
    pub uses_temporary_table: bool,
    pub parameters: Vec<Parameter>,
    pub variables: Vec<Variable>,
    /// Names and values.
    pub settings: Vec<(ByteBuf, ByteBuf)>,
    /// Tables and column numbers.
    pub updated_columns: Vec<(u32, i16)>,
}

impl Sample {
    /// A longer text is cut.
    pub const LONGEST_TEXT: usize = 1 << 20;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// The `n` of `$n`.
    pub number: i32,
    pub type_oid: u32,
    pub value: ParameterValue,
}

/// A datum as the server holds it. Turning it into text would run a type's code inside the user's statement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParameterValue {
    Null,
    ByValue(u64),
    ByReference(ByteBuf),
    /// Too large to keep, or of a type whose layout can change. It is planned as an unknown value.
    Omitted,
}

/// A place where a statement inside a function names one of the function's variables.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    /// Bytes into the text.
    pub offset: i32,
    pub parameter: i32,
}
