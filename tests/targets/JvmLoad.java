import java.util.*;
import java.util.concurrent.Semaphore;

/** Keeps the JIT, the collector and the JVM's own use of SIGSEGV busy, and checks the results. */
public class JvmLoad {
    static final Semaphore rounds = new Semaphore(0);

    static void work() {
        for (long round = 0; ; round++, rounds.release()) {
            List<Long> values = new ArrayList<>();
            for (long index = 0; index < 50_000; index++) values.add(index == 777 ? null : index + round);
            long sum = 0;
            for (Long value : values)
                try { sum += value; } catch (NullPointerException expected) { sum += 777 + round; }
            if (sum != 50_000 * round + 49_999L * 50_000 / 2) {
                System.out.println("FAILED a sum is wrong");
                System.exit(1);
            }
        }
    }

    public static void main(String[] arguments) {
        for (int count = 0; count < 2; count++) new Thread(JvmLoad::work).start();
        System.out.println("ready");
        for (Scanner input = new Scanner(System.in); input.hasNextLine(); input.nextLine()) {
            rounds.drainPermits();
            rounds.acquireUninterruptibly(2);
            System.out.println("ok");
        }
        System.exit(0);
    }
}
