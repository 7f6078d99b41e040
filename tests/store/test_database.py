import threading
from concurrent.futures import ThreadPoolExecutor

from gpusched.store.database import Database


def test_readers_that_fill_the_pool_can_all_ask_for_the_time(postgres):
    database = Database(postgres.new_database().replace("postgresql:", "postgresql+psycopg:"))
    readers = database.engine.pool.size()
    all_are_reading = threading.Barrier(readers)

    def read(_):
        with database.read():
            all_are_reading.wait(30)
            return database.now()

    with ThreadPoolExecutor(readers) as threads:
        assert len(list(threads.map(read, range(readers)))) == readers
    database.engine.dispose()
