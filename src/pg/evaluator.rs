//! Evaluates expressions over one table's columns, on rows from anywhere. An evaluator belongs inside a sandbox, whose
//! rollback frees it.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use super::catalog;
use super::datum::{Held, Layout, Value};
use super::node::{Node, Ptr};
use super::spi;

pub struct Evaluator {
    context: Ptr<pg_sys::ExprContext>,
    slot: Ptr<pg_sys::TupleTableSlot>,
}

#[derive(Clone, Copy)]
pub struct Program {
    state: Ptr<pg_sys::ExprState>,
    layout: Layout,
}

impl Program {
    /// Checks the right to execute the expression's functions.
    pub fn of(expression: Node) -> Self {
        // SAFETY: `ExecPrepareExpr` takes the same steps, and the expression has been analysed.
        let state = unsafe {
            Ptr::new(pg_sys::ExecInitExpr(pg_sys::expression_planner(expression.copy().raw().cast()), null_mut()))
        };
        Self { state: state.expect("an expression has a state"), layout: Layout::of(expression.type_oid()) }
    }
}

impl Evaluator {
    /// Starts with a row of NULLs.
    pub fn new(table: Oid) -> Self {
        // SAFETY: the slot gets its own copy of the descriptor, and the context is given the slot.
        catalog::with_open(table, |relation| unsafe {
            let slot = pg_sys::MakeSingleTupleTableSlot(
                pg_sys::CreateTupleDescCopy((*relation).rd_att),
                &pg_sys::TTSOpsVirtual,
            );
            let context = pg_sys::CreateStandaloneExprContext();
            (*context).ecxt_scantuple = pg_sys::ExecStoreAllNullTuple(slot);
            Ptr::new(context).zip(Ptr::new(slot)).map(|(context, slot)| Self { context, slot }).expect("both exist")
        })
    }

    /// # Safety
    /// The table has this column, and `value` is of its type and lives until the column is set again.
    pub unsafe fn set(&mut self, column: i16, value: Option<Datum>) {
        // SAFETY: the caller vouches for the column and the value.
        unsafe {
            self.slot.tts_values.add(column as usize - 1).write(value.unwrap_or(Datum::null()));
            self.slot.tts_isnull.add(column as usize - 1).write(value.is_none());
        }
    }

    /// The result lives until `forget`.
    pub fn run(&self, program: Program) -> Option<Value> {
        let mut is_null = false;
        // SAFETY: the program reads only the table's columns, and its result has its layout.
        unsafe {
            let datum = pg_sys::ExecEvalExprSwitchContext(program.state.raw(), self.context.raw(), &mut is_null);
            (!is_null).then(|| Value::new(datum, program.layout))
        }
    }

    /// The program must return a boolean. NULL counts as false.
    pub fn holds(&self, program: Program) -> bool {
        self.run(program).is_some_and(|value| value.datum.value() != 0)
    }

    /// The program must return a float8.
    pub fn number(&self, program: Program) -> Option<f64> {
        self.run(program).map(|value| f64::from_bits(value.datum.value() as u64))
    }

    /// What `work` allocates lives until `forget` too.
    pub fn briefly<T>(&self, work: impl FnOnce() -> T) -> T {
        super::node::in_context(self.context.ecxt_per_tuple_memory, work)
    }

    /// Frees all results so far, and acts on a cancel.
    pub fn forget(&mut self) {
        // SAFETY: the context is alive, and not current.
        unsafe { pg_sys::MemoryContextReset(self.context.ecxt_per_tuple_memory) };
        super::check_for_interrupts();
    }
}

/// Keeps one column of a query's rows beyond the sandbox.
pub struct StoredColumn {
    type_oid: Oid,
    layout: Layout,
    values: Held,
    pub rows: usize,
}

impl StoredColumn {
    /// Returns `None` if the values of the first column take more than `most_bytes`.
    pub fn of(rows: &spi::Rows, most_bytes: usize) -> Option<Self> {
        let values: Vec<_> = rows.iter().map(|row| row.value(0)).collect();
        if values.iter().flatten().map(Value::full_size).sum::<usize>() > most_bytes {
            return None;
        }
        let (type_oid, layout) = (rows.type_oid(0), Layout::of(rows.type_oid(0)));
        let flat: Vec<_> = values.iter().map(|value| value.as_ref().map(Value::flattened)).collect();
        Some(Self { type_oid, layout, values: Held::new(layout, flat.iter().map(Option::as_deref)), rows: flat.len() })
    }

    pub fn bytes(&self) -> usize {
        self.values.bytes()
    }

    /// Returns `None` for NULL.
    pub fn with_bytes<T>(&self, row: usize, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        // SAFETY: the value has this layout, and does not outlive the call.
        self.values.get(row).map(|datum| read(unsafe { Value::new(datum, self.layout) }.bytes()))
    }
}

/// Returns those of `rows` for which a condition on the table holds. `columns` are those that it reads, by their
/// numbers. Returns `None` if one of them has another type by now, or once the deadline has passed.
pub fn passing(
    table: Oid,
    condition: Node,
    columns: &[(i16, &StoredColumn)],
    rows: &[u32],
    deadline: std::time::Instant,
) -> Option<Vec<u32>> {
    const ROWS_BETWEEN_CHECKS: usize = 32;
    let mut evaluator = Evaluator::new(table);
    let is_current = |(number, column): &(i16, &StoredColumn)| {
        *number > 0 && catalog::column_type(table, *number).is_some_and(|it| it.0 == column.type_oid)
    };
    if !columns.iter().all(is_current) {
        return None;
    }
    let (program, mut passing) = (Program::of(condition), Vec::new());
    for batch in rows.chunks(ROWS_BETWEEN_CHECKS) {
        for &row in batch {
            for (number, column) in columns {
                // SAFETY: the column's type has just been checked, and its values outlive the evaluator.
                unsafe { evaluator.set(*number, column.values.get(row as usize)) };
            }
            if evaluator.holds(program) {
                passing.push(row);
            }
        }
        evaluator.forget();
        if std::time::Instant::now() > deadline {
            return None;
        }
    }
    Some(passing)
}
