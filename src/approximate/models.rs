//! Reads and writes the tables `stis_approx_specs`, which anyone may read and dump, and `stis_approx_data`, which holds
//! real rows.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::rc::Rc;

use approx::TableModel;
use itertools::Itertools;
use neural::job::Checkpoint;
use pgrx::pg_sys::{Datum, Oid};

use crate::pg::datum::{Held, Layout};
use crate::pg::sandbox::PgResult;
use crate::pg::types::{Array, Bytes, Timestamp, ToSql};
use crate::pg::{self, catalog, spi};

const SPECS: &str = "stis_internal.stis_approx_specs";
const DATA: &str = "stis_internal.stis_approx_data";
/// Until it is trained, a restored model has only its table's name.
const WITH_TABLES: &str = "stis_internal.stis_approx_specs LEFT JOIN stis_internal.stis_approx_data USING (id)
    LEFT JOIN pg_class c ON c.oid = coalesce(rel, to_regclass(table_name))";
/// Each backend caches at most this many models.
const MOST_CACHED: usize = 8;

/// Names the table and the columns that a model covers.
#[derive(Clone)]
pub struct Spec {
    pub table: Oid,
    pub id: i32,
    /// The columns of `group_by` are not repeated here.
    pub columns: Vec<String>,
    pub group_by: Vec<String>,
}

pub struct StoredModel {
    pub spec: Spec,
    /// This field and those below are `None` after a restore, until the model is trained.
    pub trained_at: Option<i64>,
    pub device: Option<String>,
    pub bytes: Option<i64>,
}

/// Holds a model together with its values as datums, which the executor can read.
pub struct Ready {
    pub model: TableModel,
    values: Vec<Held>,
}

/// A cached model is known by its table, its id and its time of training.
type CacheKey = (Oid, i32, i64);

thread_local! {
    static CACHE: RefCell<Vec<(CacheKey, Rc<Ready>)>> = const { RefCell::new(Vec::new()) };
}

impl Spec {
    pub fn new(table: Oid, columns: Vec<String>, group_by: Vec<String>) -> Self {
        let columns = columns.into_iter().filter(|name| !group_by.contains(name)).collect_vec();
        let names = [&columns, &group_by].map(|names| names.iter().sorted().collect_vec());
        let is_same =
            |other: &Self| [&other.columns, &other.group_by].map(|it| it.iter().sorted().collect_vec()) == names;
        let known = list(Some(table)).unwrap_or_default().into_iter().find(|it| is_same(&it.spec));
        let id = known.map_or((rustc_hash::FxBuildHasher.hash_one((table, &names)) >> 33) as i32, |it| it.spec.id);
        Self { table, id, columns, group_by }
    }

    /// Returns the columns in the model's order.
    pub fn all_columns(&self) -> impl Iterator<Item = &String> {
        self.group_by.iter().chain(&self.columns)
    }

    pub fn column_numbers(&self) -> Option<Vec<i16>> {
        self.all_columns().map(|name| catalog::column_number(self.table, name)).collect()
    }

    /// Checks that the caller may read every value. Each of a model's rows depends on all its columns, and on rows that
    /// a row security policy might hide.
    pub fn may_be_used(&self) -> bool {
        self.column_numbers()
            .is_some_and(|columns| catalog::may_read_every_value(self.table, &columns, pg::current_role()))
    }

    pub fn store(&self, trained: &Checkpoint) -> PgResult<()> {
        remove(self.table, Some(self.id))?;
        tidy()?;
        let sql = format!(
            "WITH spec AS (INSERT INTO {SPECS} (table_name, id, columns, group_by) VALUES ($1::regclass, $2, $3, $4))
             INSERT INTO {DATA} (rel, id, device, model) VALUES ($1, $2, $5, $6)"
        );
        let Self { table, id, columns, group_by } = self;
        with_tables(|| spi::run(&sql, &[table, id, columns, group_by, &trained.place, &&trained.state[..]]))
    }
}

impl StoredModel {
    /// Returns `None` if the model is untrained, or cannot be read.
    pub fn load(&self) -> PgResult<Option<Rc<Ready>>> {
        let Some(key) = self.trained_at.map(|time| (self.spec.table, self.spec.id, time)) else { return Ok(None) };
        if let Some(ready) = CACHE.with_borrow(|cache| cache.iter().find(|it| it.0 == key).map(|it| it.1.clone())) {
            return Ok(Some(ready));
        }
        let sql = format!("SELECT model FROM {DATA} WHERE (rel, id) = ($1, $2) ORDER BY trained_at DESC LIMIT 1");
        let read = |row: spi::Row| TableModel::from_bytes(&row.get::<Bytes>(0).0).ok();
        let model = with_tables(|| spi::map(&sql, &[&self.spec.table, &self.spec.id], read).pop())?;
        let Some(model) =
            model.flatten().filter(|it| it.origin.columns.iter().all(|it| catalog::type_row(it.1.into()).is_some()))
        else {
            return Ok(None);
        };
        let hold = |(column, origin): (&approx::model::ModelColumn, &(i16, u32, i32))| {
            Held::new(
                Layout::of(origin.1.into()),
                column.values.iter().map(|value| value.as_deref().map(Vec::as_slice)),
            )
        };
        let ready =
            Rc::new(Ready { values: model.columns.iter().zip(&model.origin.columns).map(hold).collect(), model });
        CACHE.with_borrow_mut(|cache| {
            cache.insert(0, (key, ready.clone()));
            cache.truncate(MOST_CACHED);
        });
        Ok(Some(ready))
    }
}

impl Ready {
    /// Returns a row's value. `column` is a position among the model's columns, not an attribute number.
    pub fn value(&self, column: usize, row: usize) -> Option<Datum> {
        self.values[column].get(self.model.columns[column].codes[row].into())
    }
}

fn with_tables<T>(work: impl FnOnce() -> T) -> PgResult<T> {
    catalog::with_own_table("stis_approx_data", work)
}

/// Lists the models of one table or of all tables, oldest first. A standby has none.
pub fn list(table: Option<Oid>) -> PgResult<Vec<StoredModel>> {
    if pg::is_standby() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT c.oid, id, columns, group_by, trained_at, device, octet_length(model)::int8 FROM {WITH_TABLES}
         WHERE c.oid = coalesce($1, c.oid) ORDER BY trained_at DESC NULLS LAST"
    );
    let entry = |row: spi::Row| {
        let [columns, group_by] = [2, 3].map(|at| row.get::<Array<String>>(at).into_iter().flatten().collect());
        let spec = Spec { table: row.get(0), id: row.get(1), columns, group_by };
        StoredModel {
            spec,
            trained_at: row.optional(4).map(|Timestamp(time)| time),
            device: row.optional(5),
            bytes: row.optional(6),
        }
    };
    // Two sessions can store the same model at once.
    let entries =
        with_tables(|| spi::map(&sql, &[&table], entry))?.into_iter().unique_by(|it| (it.spec.table, it.spec.id));
    Ok(entries.collect_vec().into_iter().rev().collect())
}

pub fn are_any() -> PgResult<bool> {
    with_tables(|| spi::single::<bool>(&format!("SELECT true FROM {SPECS} LIMIT 1"), &[]).is_some())
}

/// Removes one model of the table, or all of them. Returns whether there was any.
pub fn remove(table: Oid, id: Option<i32>) -> PgResult<bool> {
    delete_where("(c.oid, id) = ($1, coalesce($2, id))", &[&table, &id])
}

/// Removes the models of dropped tables, and follows those that were renamed.
pub fn tidy() -> PgResult<()> {
    let sql = format!(
        "UPDATE {SPECS} s SET table_name = rel::regclass FROM {DATA} d WHERE d.id = s.id AND table_name <> rel::regclass::text"
    );
    delete_where("c.oid IS NULL", &[])?;
    with_tables(|| spi::run(&sql, &[]))
}

fn delete_where(condition: &str, arguments: &[&dyn ToSql]) -> PgResult<bool> {
    let sql = format!(
        "WITH gone AS (SELECT id FROM {WITH_TABLES} WHERE {condition}), data AS (DELETE FROM {DATA} WHERE id IN (TABLE gone))
         DELETE FROM {SPECS} WHERE id IN (TABLE gone) RETURNING id"
    );
    with_tables(|| spi::finds_any(&sql, arguments))
}
