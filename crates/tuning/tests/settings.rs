//! Tests `stis.window` and `stis.exclude` as people type them, and the choice of indexes to give up.

use proptest::prelude::*;
use stis_tuning::exclusion::Exclusion;
use stis_tuning::room::{Spare, victims};
use stis_tuning::window::Window;

fn window(text: &str) -> Window {
    text.parse().expect("a window")
}

#[test]
fn a_window_runs_over_midnight_and_the_end_of_the_week() {
    let at = |day: usize, hour: usize| (day * 24 + hour) * 60;
    let nights = window("Mon-Fri 22:00-06:00, Sat-Sun");
    assert_eq!(nights.minutes_left(at(0, 3)), Some(0));
    assert_eq!(nights.minutes_left(at(0, 23)), Some(7 * 60));
    assert_eq!(nights.minutes_left(at(4, 22)), Some(50 * 60));
    assert_eq!(window("sun 23:30-0:15").minutes_left(0), Some(15));
    assert_eq!([window(" , "), window("0-24")].map(|it| it.minutes_left(0)), [None, None]);
}

#[test]
fn an_untidy_window_is_the_same_and_an_ambiguous_one_is_refused() {
    assert_eq!(window(" MONDAY - fri  22 – 6:00 ;\r\n sat,sun,"), window("Mon-Fri 22:00-06:00, Sat-Sun"));
    for text in ["3-3", "1:60-2", "25-1", "s 1-2", "night", "sat, sun 1-2", "10pm-6am"] {
        assert!(text.parse::<Window>().is_err(), "{text}");
    }
}

#[test]
fn exclusions_name_tables_schemas_and_patterns() {
    let exclusion: Exclusion = r#" Events,, audit.* , "My ""App"."a,b", tmp_* ,"#.parse().expect("a list");
    for (schema, table) in [("x", "events"), ("events", "x"), ("audit", "x"), ("My \"App", "a,b"), ("x", "tmp_1")] {
        assert!(exclusion.covers(schema, table), "{schema}.{table}");
    }
    for (schema, table) in [("x", "events_2"), ("x", "audit"), ("my \"app", "a,b"), ("x", "tmp")] {
        assert!(!exclusion.covers(schema, table), "{schema}.{table}");
    }
    for text in ["a b", "a.b.c", "\"a", "a;b"] {
        assert!(text.parse::<Exclusion>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn victims_free_enough_and_none_could_stay(all in prop::collection::vec((1..100u64, any::<bool>(), 0.0..9.0), 0..8), needed in 0..300u64) {
        let spares: Vec<_> = all.into_iter().map(|(bytes, is_in_use, worth)| Spare { bytes, is_in_use, worth }).collect();
        let chosen: Vec<_> = victims(&spares, needed).into_iter().map(|place| spares[place]).collect();
        let freed: u64 = chosen.iter().map(|it| it.bytes).sum();
        prop_assert!(freed >= needed || chosen.len() == spares.len());
        prop_assert!(chosen.iter().all(|it| freed - it.bytes < needed));
        let idle: u64 = spares.iter().filter(|it| !it.is_in_use).map(|it| it.bytes).sum();
        prop_assert!(idle < needed || chosen.iter().all(|it| !it.is_in_use));
    }
}
