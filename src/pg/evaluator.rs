//! Evaluates expressions over one table's columns, on rows from anywhere. An evaluator belongs inside a sandbox, whose
//! rollback frees it.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use super::catalog;
use super::datum::{Layout, Value};
use super::node::{Node, Ptr};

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
