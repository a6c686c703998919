# R8 reads this from the jar. JNA's native code finds its classes and their members by name.
-keep class com.sun.jna.** { *; }
-dontwarn java.awt.**
