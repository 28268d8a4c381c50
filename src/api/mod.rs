//! The SQL functions: each checks its arguments, calls inward, and shapes rows as sql/ declares them.

mod approx;
mod arguments;
mod fleet;
mod queue;
mod recommend;
mod report;
mod traffic;
mod train;
mod upgrade;
mod what_if;
mod worker;

use crate::pg::call::{self, sql_function};
use crate::pg::store;

sql_function!(stis_recommend, pg_finfo_stis_recommend, recommend::recommend);
sql_function!(stis_train, pg_finfo_stis_train, train::train);
sql_function!(stis_what_if, pg_finfo_stis_what_if, what_if::what_if);
sql_function!(stis_explain, pg_finfo_stis_explain, what_if::explain);
sql_function!(stis_workload, pg_finfo_stis_workload, traffic::workload);
sql_function!(stis_status, pg_finfo_stis_status, worker::status);
sql_function!(stis_apply, pg_finfo_stis_apply, worker::apply);
sql_function!(stis_revert, pg_finfo_stis_revert, worker::revert);
sql_function!(stis_keep, pg_finfo_stis_keep, worker::keep);
sql_function!(stis_reset, pg_finfo_stis_reset, traffic::reset);
sql_function!(stis_approx, pg_finfo_stis_approx, approx::approx);
sql_function!(stis_approx_part, pg_finfo_stis_approx_part, approx::part);
sql_function!(stis_approx_train, pg_finfo_stis_approx_train, approx::train);
sql_function!(stis_approx_drop, pg_finfo_stis_approx_drop, approx::drop_model);
sql_function!(stis_approx_models, pg_finfo_stis_approx_models, approx::list);
sql_function!(stis_send, pg_finfo_stis_send, queue::send);
sql_function!(stis_send_batch, pg_finfo_stis_send_batch, queue::send_batch);
sql_function!(stis_next, pg_finfo_stis_next, queue::next);
sql_function!(stis_ack, pg_finfo_stis_ack, queue::ack);
sql_function!(stis_ack_batch, pg_finfo_stis_ack_batch, queue::ack_batch);
sql_function!(stis_retry, pg_finfo_stis_retry, queue::retry);
sql_function!(stis_access, pg_finfo_stis_access, queue::access);
sql_function!(stis_drop_channel, pg_finfo_stis_drop_channel, queue::drop_channel);
sql_function!(stis_train_channel, pg_finfo_stis_train_channel, queue::train);
sql_function!(stis_queue, pg_finfo_stis_queue, queue::backlog);
sql_function!(stis_set_aside, pg_finfo_stis_set_aside, queue::set_aside);
sql_function!(stis_report, pg_finfo_stis_report, report::report);
sql_function!(stis_add_standby, pg_finfo_stis_add_standby, fleet::add_standby);
sql_function!(stis_remove_standby, pg_finfo_stis_remove_standby, fleet::remove_standby);
sql_function!(stis_standby_news, pg_finfo_stis_standby_news, fleet::standby_news);
sql_function!(stis_ask_status, pg_finfo_stis_ask_status, fleet::statuses);
sql_function!(stis_ask_advice, pg_finfo_stis_ask_advice, fleet::advice);
sql_function!(stis_make_dump_table, pg_finfo_stis_make_dump_table, upgrade::make_dump_table);
sql_function!(stis_hand_over_channels, pg_finfo_stis_hand_over_channels, upgrade::hand_over_channels);
sql_function!(stis_stored_rows, pg_finfo_stis_stored_rows, |info| call::records(info, store::return_rows));
sql_function!(stis_change_row, pg_finfo_stis_change_row, |info| call::trigger(info, store::change_row));
sql_function!(stis_restore_row, pg_finfo_stis_restore_row, |info| call::trigger(info, store::restore_row));
sql_function!(stis_make_way, pg_finfo_stis_make_way, |info| call::event_trigger(info, |statement| {
    store::refuse_new_name(statement);
    crate::worker::make_way_for(statement);
}));
sql_function!(stis_after_grant, pg_finfo_stis_after_grant, |info| {
    pgrx::pgrx_extern_c_guard(|| call::event_trigger(info, crate::queue::grants::after))
});
