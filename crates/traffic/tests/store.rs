use std::sync::atomic::AtomicU64;
use std::time::Duration;

use envelope::Unreadable;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stis_traffic::{Entry, Execution, FORMAT, Identity, Parameter, ParameterValue, Sample, Store, Usage, Variable};

const DAY: Duration = Duration::from_secs(86_400);
const SECOND: i64 = 1_000_000;

fn zeroed_words(statements: usize) -> Vec<AtomicU64> {
    (0..Store::words_for(statements)).map(|_| AtomicU64::new(0)).collect()
}

fn run(store: &Store, fingerprint: u64, text: &[u8], now: i64, milliseconds: u64) {
    let sample = || Some(Sample { text: text.to_vec().into(), ..Sample::default() });
    if let Some(ticket) = store.begin(Identity { fingerprint, database: 5, role: 10 }, now, DAY, sample) {
        let time = Duration::from_millis(milliseconds);
        store.finish(ticket, Execution { time, rows_written: 2, plan_cost: Some(8.5) });
    }
}

fn all(store: &Store, now: i64) -> Vec<Entry> {
    let mut entries = store.entries(now, DAY, |_| true);
    entries.sort_by_key(|entry| entry.identity.fingerprint);
    entries
}

#[test]
fn keeps_the_newest_samples_at_an_interval() {
    let words = zeroed_words(64);
    let store = Store::over(&words);
    for (text, second) in [("a", 0), ("b", 0), ("c", 0), ("d", 0), ("too soon", 5), ("e", 11)] {
        run(&store, 1, text.as_bytes(), second * SECOND, 3);
    }
    let [entry] = &all(&store, 11 * SECOND)[..] else { panic!("one statement") };
    assert_eq!(entry.samples.iter().map(|sample| &sample.text[..]).collect::<Vec<_>>(), [b"e", b"d", b"c", b"b"]);
    let total = Usage { calls: 6.0, finished: 6.0, milliseconds: 18.0, rows_written: 12.0, plan_cost: 51.0 };
    assert_eq!(entry.total, total);
}

#[test]
fn traffic_halves_each_half_life_and_is_forgotten_in_the_end() {
    let words = zeroed_words(64);
    let store = Store::over(&words);
    (0..8).for_each(|_| run(&store, 1, b"a", 0, 1));
    let day = 86_400 * SECOND;
    run(&store, 1, b"a", day, 1);
    let entry = &all(&store, 2 * day)[0];
    assert_eq!((entry.total.calls, entry.recent.calls), (9.0, 2.5));
    assert_eq!(all(&store, 20 * day), []);
}

#[test]
fn heavy_statements_outlive_a_flood_of_light_ones() {
    for text_bytes in [10, 5000] {
        let words = zeroed_words(256);
        let store = Store::over(&words);
        (0..20).for_each(|heavy| run(&store, heavy, b"heavy", 0, 1000));
        (100..20_000).for_each(|light| run(&store, light, &vec![b'x'; text_bytes], 0, 1));
        assert_eq!(all(&store, 0).iter().filter(|entry| entry.identity.fingerprint < 20).count(), 20);
        assert!(store.losses().evicted > 19_000);
    }
}

#[test]
fn holds_two_thirds_of_its_size_without_loss() {
    let words = zeroed_words(15_000);
    let store = Store::over(&words);
    (0..10_000).for_each(|fingerprint| run(&store, fingerprint, b"a", 0, 1));
    assert_eq!(all(&store, 0).len(), 10_000);
}

#[test]
fn concurrent_calls_are_all_counted() {
    let words = zeroed_words(64);
    let store = Store::over(&words);
    run(&store, 1, b"a", 0, 1);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20_000).for_each(|call| run(&store, 1, b"a", call * SECOND, 1)));
        }
    });
    assert_eq!(all(&store, 20_000 * SECOND)[0].total.calls, 80_001.0);
}

fn entry_with_every_field() -> Entry {
    let values = [
        ParameterValue::Null,
        ParameterValue::ByValue(7),
        ParameterValue::ByReference(vec![1, 2].into()),
        ParameterValue::Omitted,
    ];
    let sample = Sample {
        text: b"UPDATE t SET a = v".to_vec().into(),
        cut: false,
        in_trigger: true,
        uses_temporary_table: true,
        parameters: (1..).zip(values).map(|(number, value)| Parameter { number, type_oid: 23, value }).collect(),
        variables: vec![Variable { offset: 17, parameter: 2 }],
        settings: vec![(b"search_path".to_vec().into(), b"public".to_vec().into())],
        updated_columns: vec![(16_384, 1)],
    };
    let total = Usage { calls: 5.0, finished: 4.0, milliseconds: 3.0, rows_written: 2.0, plan_cost: 1.0 };
    let identity = Identity { fingerprint: 42, database: 5, role: 10 };
    Entry { identity, total, recent: Usage { calls: 2.5, ..total }, as_of: 99, query_id: None, samples: vec![sample] }
}

#[test]
fn a_version_1_file_opens_whole() {
    assert_eq!(FORMAT.decode::<Vec<Entry>>(include_bytes!("version-1.stat")), Ok(vec![entry_with_every_field()]));
}

#[test]
fn a_damaged_or_newer_file_is_refused() {
    let bytes = FORMAT.encode(&[entry_with_every_field()]);
    for position in 0..bytes.len() {
        assert_eq!(FORMAT.decode::<Vec<Entry>>(&bytes[..position]), Err(Unreadable::Damaged));
        let mut flipped = bytes.clone();
        flipped[position] ^= 2;
        assert!(FORMAT.decode::<Vec<Entry>>(&flipped).is_err());
    }
    assert_eq!(FORMAT.decode::<Vec<Entry>>(b"STISTRAF\x09\0\0\0"), Err(Unreadable::UnknownVersion(9)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn samples_stay_whole_and_survive_the_file(calls in prop::collection::vec((0..60u8, 1..6000usize), 1..400)) {
        let words = zeroed_words(32);
        let store = Store::over(&words);
        for (second, &(statement, length)) in (0..).zip(&calls) {
            run(&store, statement.into(), &vec![statement; length], second * SECOND, length as u64);
        }
        let entries = all(&store, 400 * SECOND);
        for entry in &entries {
            prop_assert!(!entry.samples.is_empty());
            for sample in &entry.samples {
                let statement = entry.identity.fingerprint as u8;
                prop_assert!(calls.contains(&(statement, sample.text.len())));
                prop_assert!(sample.text.iter().all(|&byte| byte == statement));
            }
        }

        let larger = zeroed_words(1024);
        let restored = Store::over(&larger);
        restored.restore(FORMAT.decode::<Vec<Entry>>(&FORMAT.encode(&entries)).unwrap(), DAY);
        prop_assert_eq!(all(&restored, 400 * SECOND), entries);

        // Only an arena that leaked nothing has room for this.
        store.forget(|_| true);
        run(&store, 1, &vec![1; 32 * 8 * 248 - 20], 0, 1);
        prop_assert_eq!(all(&store, 0).len(), 1);
    }
}
