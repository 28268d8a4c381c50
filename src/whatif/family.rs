//! Finds the tables that hold the rows behind one name: the table itself, or its partitions or children.

use itertools::Itertools;
use pgrx::pg_sys::{self, Oid};

use crate::pg::catalog;

/// At most this many members of a family are sampled. The others are taken to be like the nearest in size.
const MOST_SAMPLED: usize = 3;

#[derive(Clone, Debug)]
pub struct Member {
    pub oid: Oid,
    pub name: String,
    pub owner: Oid,
    pub pages: u32,
    pub rows: f64,
    /// Without statistics, `rows` is a guess from the columns' types.
    pub analysed: bool,
    /// Is true if any value is stored out of line.
    pub has_toasted_values: bool,
}

#[derive(Debug)]
pub struct Family {
    pub members: Vec<Member>,
    /// Holds the positions in `members` of the tables to sample, the largest first.
    pub sampled: Vec<usize>,
}

impl Family {
    /// Must run inside a sandbox.
    pub fn of(table: Oid) -> Self {
        let members = catalog::with_descendants(table)
            .into_iter()
            .filter(|&it| it == table || !catalog::is_temporary(it))
            .filter_map(Member::of)
            .collect_vec();
        let filled = (0..members.len()).filter(|&place| members[place].pages > 0);
        let by_size = filled.sorted_by_key(|&place| std::cmp::Reverse(members[place].pages)).collect_vec();
        let sampled = (0..MOST_SAMPLED)
            .filter_map(|step| by_size.get(step * by_size.len() / MOST_SAMPLED))
            .copied()
            .dedup()
            .collect();
        Self { members, sampled }
    }

    pub fn bytes(&self) -> u64 {
        self.members.iter().map(|member| u64::from(member.pages) * advisor::size::PAGE_BYTES).sum()
    }
}

impl Member {
    pub(super) fn of(oid: Oid) -> Option<Self> {
        let has_rows = |row: &pg_sys::FormData_pg_class| {
            matches!(row.relkind as u8, pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW)
        };
        let row = catalog::relation(oid).filter(has_rows)?;
        Some(Self {
            oid,
            name: catalog::relation_name(oid)?,
            owner: row.relowner,
            pages: catalog::pages(oid),
            rows: catalog::estimated_rows(oid),
            analysed: row.reltuples > 0.0,
            has_toasted_values: row.reltoastrelid != Oid::INVALID && catalog::pages(row.reltoastrelid) > 0,
        })
    }
}
