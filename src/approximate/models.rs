//! The tables `stis_approx_specs`, which anyone may read and dump, and `stis_approx_data`, which holds real rows.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::rc::Rc;

use approx::Model;
use itertools::Itertools;
use neural::job::Checkpoint;
use pgrx::pg_sys::{Datum, Oid};

use crate::pg::datum::{Bytes, Held, Layout};
use crate::pg::sandbox::Outcome;
use crate::pg::{self, catalog, spi, text};

const SPECS: &str = "stis_internal.stis_approx_specs";
const DATA: &str = "stis_internal.stis_approx_data";
/// In each backend.
const MOST_CACHED: usize = 8;

/// What a model is of.
#[derive(Clone)]
pub struct Spec {
    pub table: Oid,
    pub id: i32,
    /// Without those of `group_by`.
    pub columns: Vec<String>,
    pub group_by: Vec<String>,
}

pub struct Entry {
    pub spec: Spec,
    /// This and the rest are `None` after a restore, until it is trained.
    pub trained_at: Option<i64>,
    pub device: Option<String>,
    pub bytes: Option<i64>,
}

/// A model whose values the executor can read.
pub struct Ready {
    pub model: Model,
    values: Vec<Held>,
}

/// A table, an id and a time of training.
type Key = (Oid, i32, i64);

thread_local! {
    static CACHE: RefCell<Vec<(Key, Rc<Ready>)>> = const { RefCell::new(Vec::new()) };
}

impl Spec {
    pub fn new(table: Oid, columns: Vec<String>, group_by: Vec<String>) -> Self {
        let columns = columns.into_iter().filter(|name| !group_by.contains(name)).collect_vec();
        let names = [&columns, &group_by].map(|names| names.iter().sorted().collect_vec());
        let is_same =
            |other: &Self| [&other.columns, &other.group_by].map(|it| it.iter().sorted().collect_vec()) == names;
        let known = list(Some(table)).unwrap_or_default().into_iter().find(|it| is_same(&it.spec));
        let id = known.map_or((rustc_hash::FxBuildHasher.hash_one(&names) >> 33) as i32, |it| it.spec.id);
        Self { table, id, columns, group_by }
    }

    /// In the model's order.
    pub fn all_columns(&self) -> impl Iterator<Item = &String> {
        self.group_by.iter().chain(&self.columns)
    }

    pub fn column_numbers(&self) -> Option<Vec<i16>> {
        self.all_columns().map(|name| catalog::column_number(self.table, name)).collect()
    }

    /// Each of its rows depends on all its columns, and on rows that a policy might hide.
    pub fn may_be_used(&self) -> bool {
        self.column_numbers()
            .is_some_and(|columns| catalog::may_read_every_value(self.table, &columns, pg::current_role()))
    }

    fn condition(&self) -> String {
        format!("(rel, id) = ({}::regclass, {})", self.table.to_u32(), self.id)
    }

    pub fn store(&self, trained: &Checkpoint) -> Outcome<()> {
        remove(self.table, Some(self.id))?;
        let (rel, id) = (self.table.to_u32(), self.id);
        let sql = format!(
            "WITH spec AS (INSERT INTO {SPECS} (rel, id, columns, group_by) VALUES ({rel}, {id}, $1::text[], $2::text[]))
             INSERT INTO {DATA} (rel, id, device, model) VALUES ({rel}, {id}, $3, $4::bytea)"
        );
        let [columns, group_by] = [&self.columns, &self.group_by].map(|names| text::array(names));
        with_tables(|| {
            drop(spi::change(&sql, &[&columns, &group_by, &trained.place, &spi::bytea(&trained.state)], |_| ()))
        })
    }
}

impl Entry {
    /// `None` if it is untrained, or cannot be read.
    pub fn load(&self) -> Outcome<Option<Rc<Ready>>> {
        let Some(key) = self.trained_at.map(|time| (self.spec.table, self.spec.id, time)) else { return Ok(None) };
        if let Some(ready) = CACHE.with_borrow(|cache| cache.iter().find(|it| it.0 == key).map(|it| it.1.clone())) {
            return Ok(Some(ready));
        }
        let sql = format!("SELECT model FROM {DATA} WHERE {} ORDER BY trained_at DESC LIMIT 1", self.spec.condition());
        let model = with_tables(|| spi::map(&sql, &[], |row| Model::from_bytes(&row.get::<Bytes>(0).0).ok()).pop())?;
        let Some(model) =
            model.flatten().filter(|it| it.origin.columns.iter().all(|it| catalog::type_row(it.1.into()).is_some()))
        else {
            return Ok(None);
        };
        let hold = |(column, origin): (&approx::model::Column, &(i16, u32, i32))| {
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
    /// Of the model's column at this place.
    pub fn value(&self, column: usize, row: usize) -> Option<Datum> {
        self.values[column].get(self.model.columns[column].codes[row].into())
    }
}

fn with_tables<T>(work: impl FnOnce() -> T) -> Outcome<T> {
    catalog::with_own_table("stis_approx_data", work)
}

/// Of one table or of all, dropped ones included; the oldest first.
pub fn list(table: Option<Oid>) -> Outcome<Vec<Entry>> {
    let sql = format!(
        "SELECT rel::oid, id, columns, group_by, trained_at, device, octet_length(model)::int8
         FROM {SPECS} LEFT JOIN {DATA} USING (rel, id) WHERE {} IN (0, rel::oid) ORDER BY trained_at DESC NULLS LAST",
        table.map_or(0, Oid::to_u32)
    );
    let entry = |row: spi::Row| {
        let [columns, group_by] = [2, 3].map(|at| row.get::<Vec<Option<String>>>(at).into_iter().flatten().collect());
        let spec = Spec { table: row.get(0), id: row.get(1), columns, group_by };
        Entry { spec, trained_at: row.optional(4), device: row.optional(5), bytes: row.optional(6) }
    };
    // Two sessions can store the same model at once.
    let entries = with_tables(|| spi::map(&sql, &[], entry))?.into_iter().unique_by(|it| (it.spec.table, it.spec.id));
    Ok(entries.collect_vec().into_iter().rev().collect())
}

/// One model of the table, or all. Those of dropped tables go too. Returns whether there was one.
pub fn remove(table: Oid, id: Option<i32>) -> Outcome<bool> {
    let is_meant = format!("rel::oid = {} AND id = {}", table.to_u32(), id.map_or("id".into(), |id| id.to_string()));
    let goes = format!("{is_meant} OR NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = rel)");
    let sql =
        format!("WITH data AS (DELETE FROM {DATA} WHERE {goes}) DELETE FROM {SPECS} WHERE {goes} RETURNING {is_meant}");
    with_tables(|| spi::change(&sql, &[], |row| row.get::<bool>(0)).contains(&true))
}
