//! Writes advice as SQL statements, each with its reason. The settings must be neutral.

use advisor::NAME_PREFIX;
use advisor::search::Choice;
use itertools::Itertools;
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashSet;

use super::drops::Drop;
use super::workload::Workload;
use crate::pg::{catalog, text};
use crate::whatif::{Definition, Hypothetical};

#[derive(Clone, Copy, Default, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum StepAction {
    #[default]
    Create,
    Analyze,
    Drop,
}

#[derive(Default)]
pub struct Step {
    pub action: StepAction,
    pub ddl: String,
    pub table_name: String,
    pub size_bytes: Option<i64>,
    pub time_saved: Option<f64>,
    pub statements: Vec<String>,
    pub reason: String,
}

/// Invalid indexes are dropped first, or a parent's new index could adopt one. The other drops go last.
pub fn in_order(workload: &Workload, choices: &[Choice], built: &[Hypothetical], drops: Vec<Drop>) -> Vec<Step> {
    let (invalid, superseded): (Vec<_>, Vec<_>) = drops.into_iter().partition(|drop| !drop.index.valid);
    let mut names = Names::default();
    let creates =
        choices.iter().zip(built).flat_map(|(choice, index)| create(workload, choice, index, &mut names)).collect_vec();
    let with_expressions = built.iter().filter(|it| it.definition.index.has_expression());
    let to_analyze = with_expressions.flat_map(|it| {
        if catalog::is_partitioned(it.definition.table) { vec![it.definition.table] } else { members(it) }
    });
    let analyzes = to_analyze.unique().filter_map(catalog::relation_name).map(|table_name| Step {
        action: StepAction::Analyze,
        ddl: format!("ANALYZE {table_name};"),
        table_name,
        reason: "The planner knows nothing about a new index's expression until the table is analysed.".into(),
        ..Step::default()
    });
    invalid.into_iter().map(drop).chain(creates).chain(analyzes).chain(superseded.into_iter().map(drop)).collect()
}

fn drop(Drop { index, reason }: Drop) -> Step {
    Step {
        action: StepAction::Drop,
        ddl: format!("DROP INDEX CONCURRENTLY {};", index.name),
        table_name: index.table_name.clone(),
        size_bytes: Some(index.bytes as i64),
        reason,
        ..Step::default()
    }
}

fn create(workload: &Workload, choice: &Choice, built: &Hypothetical, names: &mut Names) -> Vec<Step> {
    let helped = choice.helps.iter().map(|help| workload.origins[help.statement].source).unique().collect_vec();
    let reason = reason(choice, helped.len(), &built.definition);
    let definition = choice.index.definition();
    let mut step = |table: Oid, concurrently: &str, bytes: u64, reason: String| {
        let table_name = catalog::relation_name(table)?;
        let name = names.choose(table, choice, &definition)?;
        Some(Step {
            action: StepAction::Create,
            ddl: format!("CREATE INDEX {concurrently}{name} ON {table_name} {definition};"),
            table_name,
            size_bytes: Some(bytes as i64),
            time_saved: Some(choice.time_saved * bytes as f64 / built.bytes().max(1) as f64),
            statements: helped.iter().map(|&source| text::excerpt(&workload.sources[source].text)).collect(),
            reason,
        })
    };
    let on_member = |member: Oid| step(member, "CONCURRENTLY ", built.extents[&member].size.bytes(), reason.clone());
    let mut steps = members(built).into_iter().filter_map(on_member).collect_vec();
    if catalog::is_partitioned(built.definition.table) {
        let reason = "Builds nothing: it adopts the partitions' indexes, under a brief lock, so that new partitions get one too.";
        steps.extend(step(built.definition.table, "", 0, reason.into()));
        // That step covers the parents in between; a second index on one of them would have nothing left to adopt.
        names
            .created
            .extend(catalog::with_descendants(built.definition.table).into_iter().map(|it| (it, definition.clone())));
    }
    steps
}

fn members(index: &Hypothetical) -> Vec<Oid> {
    index.extents.keys().copied().sorted_by_key(|oid| oid.to_u32()).collect()
}

fn reason(choice: &Choice, statements: usize, definition: &Definition) -> String {
    let mut reason = match choice.helps.first() {
        None => "Other new indexes rely on it.".into(),
        Some(most) => {
            let change = format!("from about {} to {} ms a call", rounded(most.ms_before), rounded(most.ms_after));
            if statements == 1 {
                format!("Takes one statement {change}.")
            } else {
                format!("Speeds up {statements} statements, the first {change}.")
            }
        }
    };
    if choice.upkeep >= 0.0005 {
        reason += &format!(" Keeping it up adds {:.1}% to the workload's time.", choice.upkeep * 100.0);
    }
    for hazard in &definition.hazards {
        reason += &format!(" Risk: {hazard}.");
    }
    reason
}

/// Rounds to two significant digits.
pub fn rounded(milliseconds: f64) -> String {
    let milliseconds = milliseconds.max(0.001);
    let unit = 10_f64.powf(milliseconds.log10().floor() - 1.0);
    format!("{:.*}", (-unit.log10()).round().clamp(0.0, 3.0) as usize, (milliseconds / unit).round() * unit)
}

#[derive(Default)]
struct Names {
    taken: FxHashSet<(Oid, String)>,
    created: FxHashSet<(Oid, String)>,
}

impl Names {
    /// Returns a quoted name, or `None` if the table is gone or gets this index from an earlier step.
    fn choose(&mut self, table: Oid, choice: &Choice, definition: &str) -> Option<String> {
        let row = catalog::relation(table)?;
        if !self.created.insert((table, definition.into())) {
            return None;
        }
        let labels = (0..).map(|number| if number == 0 { "idx".into() } else { format!("idx{number}") });
        let mut free = labels.filter_map(|label| index_name(&row, &choice.index, &label));
        free.find(|name| self.taken.insert((row.relnamespace, name.clone()))).map(|name| text::quote_identifier(&name))
    }
}

/// Returns an unquoted name, or `None` if a relation has that name.
pub fn index_name(table: &pg_sys::FormData_pg_class, index: &advisor::Index, label: &str) -> Option<String> {
    let first = format!("{NAME_PREFIX}{}", catalog::name_of(&table.relname));
    let keys = index.keys.iter().flat_map(|key| key.operand.columns.iter()).unique();
    let second = keys.map(|column| column.replace('"', "")).join("_");
    // This shares out the room as the server does, whose own code would cut through characters in SQL_ASCII.
    let [first, second] = [first, second].map(|it| text::encode(&it));
    let room = pg_sys::NAMEDATALEN as usize - 3 - label.len();
    let start = text::clip(first.as_bytes(), room.div_ceil(2).max(room.saturating_sub(second.count_bytes())));
    let parts = [start, text::clip(second.as_bytes(), room - start.len())].map(text::decode);
    let name = format!("{}_{}_{label}", parts[0], parts[1]);
    (!catalog::is_name_taken(table.relnamespace, &name)).then_some(name)
}
