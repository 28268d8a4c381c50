use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use stis_advisor::{Index, Key, Method, Operand};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Returns a btree with one key for each letter of `columns`.
pub fn btree(table: u32, columns: &str) -> Index {
    let keys: Vec<_> = columns.chars().map(|column| Key::plain(Operand::column(&column.to_string()))).collect();
    Index::new(table, Method::Btree, &keys)
}
