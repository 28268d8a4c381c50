//! Plans a statement again, as the role that ran it. Only measured training executes it.
//!
//! Each call parses the text anew inside a sandbox of its own, so no lock is held from one call to the next and no
//! tree can go stale.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString};
use std::time::Duration;

use itertools::Itertools;
use pgrx::PgSqlErrorCode::{self, ERRCODE_SYNTAX_ERROR};
use pgrx::pg_sys::{self, CmdType, Oid, RawParseMode};
use prediction::plan::PlanTree;
use rustc_hash::FxHashSet;
use traffic::Sample;

use super::counting::RowCounter;
use super::planning::{PlannedTable, Planning};
use super::{Hypothetical, demotion};
use crate::pg::node::{Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, executor, parameters, parser, text, version};

/// PL/pgSQL also sends bare expressions and assignments, which the parser takes in modes of their own.
const PARSE_MODES: [RawParseMode::Type; 5] = [
    RawParseMode::RAW_PARSE_DEFAULT,
    RawParseMode::RAW_PARSE_PLPGSQL_EXPR,
    RawParseMode::RAW_PARSE_PLPGSQL_ASSIGN1,
    RawParseMode::RAW_PARSE_PLPGSQL_ASSIGN2,
    RawParseMode::RAW_PARSE_PLPGSQL_ASSIGN3,
];

pub struct PlannableStatement {
    /// The statement is planned as the role that ran it, unless `demotion` has called for a lesser one.
    role: Cell<Oid>,
    sample: Sample,
    origin: StatementOrigin,
    parse_mode: Cell<Option<RawParseMode::Type>>,
}

#[derive(Clone, Copy, PartialEq)]
enum StatementOrigin {
    /// The statement was captured with its settings.
    Captured,
    /// The statement comes from pg_stat_statements without settings, so it takes the caller's.
    Statistics,
    /// The statement is the caller's own, and is planned as EXPLAIN would plan it.
    Given,
}

#[derive(Clone, Copy, Default)]
pub struct Scenario<'a> {
    pub indexes: &'a [&'a Hypothetical],
    pub hidden: &'a [Oid],
    /// The inspector is shown every table that the planner looked at, while the planner's knowledge of them still
    /// holds.
    pub(super) inspect: Option<Inspector<'a>>,
    /// If this is set, each plan is described as a tree of operators. Its rows are counted if there is a counter.
    pub(super) description: Option<Option<&'a RefCell<RowCounter>>>,
    /// Only `PlannableStatement::execute` sets this flag.
    is_to_run: bool,
}

pub type Inspector<'a> = &'a dyn Fn(&[PlannedTable]);

/// Holds a statement's plans, which live only as long as the sandbox.
pub struct Planned<'a> {
    /// There is more than one plan where a rule adds statements.
    pub plans: Vec<Ptr<pg_sys::PlannedStmt>>,
    /// Describes the plans, if the scenario asked for that.
    pub trees: Vec<PlanTree>,
    /// See `advisor::search::Answer`.
    pub work: u64,
    text: &'a CStr,
    values: pg_sys::ParamListInfo,
}

impl<'a> Scenario<'a> {
    pub fn new(indexes: &'a [&'a Hypothetical], hidden: &'a [Oid]) -> Self {
        Self { indexes, hidden, ..Self::default() }
    }

    pub fn inspected(self, inspect: Inspector<'a>) -> Self {
        Self { inspect: Some(inspect), ..self }
    }

    pub fn described(self, counter: Option<&'a RefCell<RowCounter>>) -> Self {
        Self { description: Some(counter), ..self }
    }

    /// Returns the tables whose indexes the scenario changes.
    pub fn tables(&self) -> FxHashSet<Oid> {
        let losing = self.hidden.iter().map(|&index| catalog::table_of_index(index, true));
        self.indexes.iter().flat_map(|index| index.extents.keys().copied()).chain(losing).collect()
    }

    pub fn find(&self, oid: Oid) -> Option<&'a Hypothetical> {
        self.indexes.iter().copied().find(|index| index.oid == oid)
    }
}

impl PlannableStatement {
    pub fn captured(role: Oid, sample: Sample) -> Self {
        Self { role: Cell::new(role), sample, origin: StatementOrigin::Captured, parse_mode: Cell::new(None) }
    }

    pub fn given(sql: &str) -> Self {
        let sample = Sample { text: text::encode(sql).into_bytes().into(), ..Sample::default() };
        let parse_mode = Cell::new(Some(RawParseMode::RAW_PARSE_DEFAULT));
        Self { role: Cell::new(pg::current_role()), sample, origin: StatementOrigin::Given, parse_mode }
    }

    pub fn from_statistics(role: Oid, sql: &str) -> Self {
        let mut statement = Self { role: Cell::new(role), origin: StatementOrigin::Statistics, ..Self::given(sql) };
        // With a search path of their choosing, the caller could choose what runs as that role.
        if !catalog::has_rights_of(pg::current_role(), role) {
            statement.origin = StatementOrigin::Captured;
            statement.sample.settings = vec![(b"search_path".to_vec().into(), b"\"$user\", public".to_vec().into())];
        }
        statement
    }

    pub fn role(&self) -> Oid {
        self.role.get()
    }

    /// Returns whether the text has parameters, and no values for them that could be taken for its own constants.
    pub fn leaves_values_open(&self) -> bool {
        self.sample.parameters.is_empty() && self.sample.text.windows(2).any(|it| it == b"$1")
    }

    pub fn plan<T>(&self, scenario: Scenario, read: impl Fn(&Planned) -> PgResult<T>) -> PgResult<T> {
        self.require_plannable()?;
        if self.origin == StatementOrigin::Given {
            return self.plan_in_any_mode(scenario, &read);
        }
        loop {
            match demotion::guarded(|| self.plan_in_any_mode(scenario, &read)) {
                // Each turn has fewer rights than the last, so this ends.
                (Err(_), Some(owner)) if demotion::is_lesser(owner, self.role()) => self.role.set(owner),
                (outcome, _) => return outcome,
            }
        }
    }

    /// Executes the statement read-only, and returns the time that `clock` shows for the executor. Refuses a statement
    /// that calls a volatile function, whose effects a rollback may not undo.
    pub fn execute(&self, hidden: &[Oid], clock: fn() -> Duration) -> PgResult<Duration> {
        self.plan(Scenario { hidden, is_to_run: true, ..Scenario::default() }, |planned| {
            let start = clock();
            for &plan in &planned.plans {
                executor::execute(plan, planned.text, planned.values);
            }
            Ok(clock().saturating_sub(start))
        })
    }

    fn plan_in_any_mode<T>(&self, scenario: Scenario, read: impl Fn(&Planned) -> PgResult<T>) -> PgResult<T> {
        let in_mode = |mode| sandbox::as_role(self.role(), || self.plan_here(mode, scenario, &read));
        if let Some(mode) = self.parse_mode.get() {
            return in_mode(mode);
        }
        let mut faults = Vec::new();
        for mode in PARSE_MODES {
            match in_mode(mode) {
                Err(fault) if fault.code == ERRCODE_SYNTAX_ERROR || !faults.is_empty() => faults.push(fault),
                outcome => {
                    self.parse_mode.set(Some(mode));
                    return outcome;
                }
            }
        }
        let telling = faults.iter().rposition(|fault| fault.code != ERRCODE_SYNTAX_ERROR);
        Err(faults.swap_remove(telling.unwrap_or(0)))
    }

    fn require_plannable(&self) -> PgResult<()> {
        if self.sample.cut {
            let limit = Sample::LONGEST_TEXT >> 20;
            Err(Message::new(
                PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                format!("it is longer than the {limit} MB that capture keeps"),
            ))
        } else if self.sample.uses_temporary_table {
            Err(uses_temporary_table())
        } else if !catalog::role_exists(self.role()) {
            Err(Message::new(PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT, "the role that ran it has been dropped"))
        } else {
            Ok(())
        }
    }

    fn plan_here<T>(
        &self,
        mode: RawParseMode::Type,
        scenario: Scenario,
        read: impl Fn(&Planned) -> PgResult<T>,
    ) -> PgResult<T> {
        if self.origin == StatementOrigin::Captured {
            sandbox::adopt_settings(self.sample.settings.iter().map(|(name, value)| (&name[..], &value[..])));
        }
        let text = CString::new(self.sample.text.to_vec()).unwrap_or_default();
        let raw = parser::parse(&text, mode)
            .exactly_one()
            .map_err(|_| Message::new(ERRCODE_SYNTAX_ERROR, "it is not one statement"))?;
        let inner = raw.at(|it| it.stmt).and_then(parser::plannable_part);
        let inner =
            inner.ok_or_else(|| Message::unsupported("only SELECT, INSERT, UPDATE, DELETE and MERGE have plans"))?;
        let is_cursor = raw.at(|it| it.stmt).and_then(Node::cast::<pg_sys::DeclareCursorStmt>).is_some();
        let options = if is_cursor { pg_sys::CURSOR_OPT_FAST_PLAN } else { pg_sys::CURSOR_OPT_PARALLEL_OK };

        let query = parameters::analyze(inner, &text, &self.sample);
        let values = parameters::bind(&self.sample);
        let planning = Planning::new(values, scenario, is_cursor);
        planning.during(|| {
            let queries = executor::rewrite(query);
            if scenario.is_to_run && queries.clone().any(|query| query.node().is_volatile()) {
                return Err(Message::unsupported("it calls a volatile function"));
            }
            let queries = queries.filter(|query| query.commandType != CmdType::CMD_UTILITY);
            let mut plans = Vec::new();
            for query in queries {
                let plan = executor::plan(query, &text, options, values);
                version::require_table_rights(plan);
                plans.push(plan);
            }
            read(&Planned { plans, trees: planning.trees.take(), work: planning.work.get(), text: &text, values })
        })
    }
}

impl Planned<'_> {
    pub fn cost(&self) -> f64 {
        self.plans.iter().filter_map(|plan| plan.at(|it| it.planTree)).map(|tree| tree.total_cost).sum()
    }

    /// Returns the indexes that the plans use, both real and hypothetical.
    pub fn indexes(&self) -> Vec<Oid> {
        self.plans.iter().flat_map(|plan| plan.nodes()).filter_map(Ptr::index).unique().collect()
    }

    /// Returns every table that the plans depend on, including those whose join was removed.
    pub fn tables(&self) -> Vec<Oid> {
        self.plans.iter().filter_map(|plan| plan.at(|it| it.relationOids)).flat_map(Ptr::oids).collect()
    }

    pub fn explain(&self) -> String {
        self.plans.iter().map(|&plan| executor::explain(plan, self.text, self.values)).collect()
    }

    pub fn refuse_temporary_tables(&self) -> PgResult<()> {
        let mut entries =
            self.plans.iter().flat_map(|plan| plan.list(|it| it.rtable).of_type::<pg_sys::RangeTblEntry>());
        if entries.any(|it| it.relid != Oid::INVALID && catalog::is_temporary(it.relid)) {
            Err(uses_temporary_table())
        } else {
            Ok(())
        }
    }
}

fn uses_temporary_table() -> Message {
    Message::unsupported("it uses a temporary table")
}
