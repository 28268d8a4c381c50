//! Runs SQL that stis wrote. The settings must be neutral, as they are inside a neutral sandbox or in the worker.

use std::ffi::c_char;
use std::ptr::null_mut;

use pgrx::pg_sys;

use super::datum::{Layout, Value};
use super::node::Ptr;
use super::types::{self, FromSql, ToSql};
use super::{text, version};

pub struct Rows(Ptr<pg_sys::SPITupleTable>);

#[derive(Clone, Copy)]
pub struct Row<'a> {
    rows: &'a Rows,
    number: usize,
}

/// Runs `sql` and hands its rows to `read`.
pub fn query<T>(sql: &str, arguments: &[&dyn ToSql], read: impl FnOnce(&Rows) -> T) -> T {
    execute(sql, arguments, true, |rows| read(&rows.expect("a query returns rows")))
}

/// Runs a statement that writes, or must see what the transaction has just written. Returns its rows, if it has any.
pub fn change<T>(sql: &str, arguments: &[&dyn ToSql], read: impl FnMut(Row) -> T) -> Vec<T> {
    execute(sql, arguments, false, |rows| rows.iter().flat_map(Rows::iter).map(read).collect())
}

fn execute<T>(sql: &str, arguments: &[&dyn ToSql], read_only: bool, read: impl FnOnce(Option<Rows>) -> T) -> T {
    let sql = text::encode(sql);
    let mut types: Vec<_> = arguments.iter().map(|it| it.types()[0]).collect();
    let datum =
        |it: &&dyn ToSql| it.to_sql().map_or((pg_sys::Datum::null(), b'n' as c_char), |datum| (datum, b' ' as _));
    let (mut values, nulls): (Vec<_>, Vec<_>) = arguments.iter().map(datum).unzip();
    let count = values.len() as i32;
    let memory = super::node::current_memory();
    // SAFETY: each type has one value. After an error the sandbox's rollback closes the connection.
    let table = unsafe {
        pg_sys::SPI_connect();
        pg_sys::SPI_tuptable = null_mut();
        pg_sys::SPI_execute_with_args(
            sql.as_ptr(),
            count,
            types.as_mut_ptr(),
            values.as_mut_ptr(),
            nulls.as_ptr(),
            read_only,
            0,
        );
        pg_sys::MemoryContextSwitchTo(memory);
        Ptr::new(pg_sys::SPI_tuptable)
    };
    let result = read(table.map(Rows));
    // SAFETY: `read` cannot have kept the rows.
    unsafe { pg_sys::SPI_finish() };
    result
}

/// Runs a statement for its effect alone.
pub fn run(sql: &str, arguments: &[&dyn ToSql]) {
    execute(sql, arguments, false, |_| ());
}

/// Runs a statement as `change` does, and returns whether it gave any row.
pub fn finds_any(sql: &str, arguments: &[&dyn ToSql]) -> bool {
    execute(sql, arguments, false, |rows| rows.is_some_and(|it| it.iter().len() > 0))
}

/// Runs `sql` as `query` does, and maps each row with `read`.
pub fn map<T>(sql: &str, arguments: &[&dyn ToSql], read: impl FnMut(Row) -> T) -> Vec<T> {
    query(sql, arguments, |rows| rows.iter().map(read).collect())
}

/// Returns the first column of the first row.
pub fn single<T: FromSql>(sql: &str, arguments: &[&dyn ToSql]) -> Option<T> {
    query(sql, arguments, |rows| rows.iter().next()?.optional(0))
}

impl Rows {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        (0..self.0.numvals as usize).map(|number| Row { rows: self, number })
    }

    pub fn type_oid(&self, column: usize) -> pg_sys::Oid {
        self.attribute(column).atttypid
    }

    fn attribute(&self, column: usize) -> Ptr<pg_sys::FormData_pg_attribute> {
        version::attribute(self.0.at(|it| it.tupdesc).expect("a descriptor"), column)
    }
}

impl Row<'_> {
    pub fn value(self, column: usize) -> Option<Value> {
        let (table, attribute) = (self.rows.0, self.rows.attribute(column));
        let layout =
            Layout { length: attribute.attlen, by_value: attribute.attbyval, alignment: attribute.attalign as u8 };
        let mut is_null = false;
        // SAFETY: the row and the column exist, and the descriptor gives the layout.
        unsafe {
            let datum =
                pg_sys::SPI_getbinval(*table.vals.add(self.number), table.tupdesc, column as i32 + 1, &mut is_null);
            (!is_null).then(|| Value::new(datum, layout))
        }
    }

    #[track_caller]
    pub fn optional<T: FromSql>(self, column: usize) -> Option<T> {
        types::require_among(T::TYPES, self.rows.type_oid(column));
        // SAFETY: the type has just been checked.
        self.value(column).map(|value| unsafe { T::from_sql(value.datum) })
    }

    #[track_caller]
    pub fn get<T: FromSql + Default>(self, column: usize) -> T {
        self.optional(column).unwrap_or_default()
    }
}
